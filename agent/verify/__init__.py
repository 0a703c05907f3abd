"""Checking a stored run again, with no model. `docs/reference/verification.md` says what is trusted and what is not."""
