"""Training the policy. Read a rollout's way to the loss in this order:

1. `methods.py` builds the trainer for the recipe's method.
2. `rollouts.py` runs a batch of attempts with the newest weights, and turns each into one token sequence.
3. `reward.py` says what each rollout earns.
4. `trainer.py` turns rewards into advantages, and adds the selection loss to the policy loss.
5. `passes.py` computes the log-probabilities that the policy loss needs.
"""
