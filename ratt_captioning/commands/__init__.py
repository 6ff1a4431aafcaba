"""What the commands in ratt.py do."""
