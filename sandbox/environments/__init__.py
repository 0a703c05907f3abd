"""What a repository needs installed, and installing it. Each ecosystem has a file. Start from `recipe.py`."""
