"""Isolated copy-on-write workspaces, in Docker or bubblewrap. Internal: start from `workspace.py`."""
