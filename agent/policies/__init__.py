"""Whatever chooses the next action, behind the interface in `base.py`. `choose.py` picks one."""
