"""What a policy trains on, read, checked and turned into token ids. Start from `load.py`."""
