"""The training process. Everything here imports torch."""
