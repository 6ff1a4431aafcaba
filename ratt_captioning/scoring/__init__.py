"""What the scores in evaluate.py stand on: the scorer's tokens, counted n-grams, and METEOR's Java process."""
