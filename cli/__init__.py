"""The commands and their display. `app.py` lists them, and each group of commands has a file."""
