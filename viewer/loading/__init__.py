"""Finding stored work, and reading it into the records that pages show. Start at `catalogue.py`."""
