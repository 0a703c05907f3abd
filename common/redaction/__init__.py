"""Hiding secrets from the model, and from everything that is published. Start from `redactor.py`."""
