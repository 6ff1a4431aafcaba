"""All that a run has learned, and captioning with it."""
