"""Making contrastive pairs, and training a policy or a judge.

`train.py` is the command's side of a run, and `rl/` is what its training processes do.
"""
