"""The fast form of the decoders in models.py: batches without padding, and one fused time loop."""
