"""Making tasks from a repository. Start at `make.py`."""
