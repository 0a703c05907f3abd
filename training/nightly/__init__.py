"""The nightly job. Start at `night.py`, which runs the stages in order. Each stage has a file under its name."""
