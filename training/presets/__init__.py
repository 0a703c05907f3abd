"""The ready-made recipes, and the one way in which any recipe is loaded."""
