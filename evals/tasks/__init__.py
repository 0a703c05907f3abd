"""Loading tasks (`loading.py`), building their trees and environments (`workbench.py`), and making new ones."""
