"""Visual questions as the task of reinforcement learning."""
