"""What the readers in data.py stand on: tasks, a user's own table, the toy data, and downloads."""
