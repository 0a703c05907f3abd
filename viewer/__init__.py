"""Pages, plots and the `view` server. `loading/` reads stored work into `records.py`, and `site.py` shows it."""
