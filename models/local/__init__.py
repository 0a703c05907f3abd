"""Models in this process. This folder holds all of the core's torch. Start from `loading.py`."""
