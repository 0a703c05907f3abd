"""Long-RewardBench: scoring a judge on it (`evaluate.py`), and building more of it (`build.py`)."""
