"""Contrastive pairs, and training on them and on rollouts."""
