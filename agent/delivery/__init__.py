"""Handing a patch over: into the checkout, onto a branch, or as a pull request. Start from `deliver.py`."""
