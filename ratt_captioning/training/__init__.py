"""What the loop in train.py is handed: the data on the device, and the scorecard that it fills."""
