"""The selection question: which of two contexts supports an answer."""
