"""Long-RewardBench: scoring a judge on it (`bench.py`), and building more of it (`build.py`)."""
