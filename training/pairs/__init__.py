"""Contrastive pairs: two contexts, of which only one supports an answer.

`runs/`, `neighbours/` and `images/` each make them in their own way. This folder holds what the three share.
"""
