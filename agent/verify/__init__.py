"""Checking a stored run again, with no model. `docs/verifying.md` says what is trusted and what is not."""
