"""The parts of the races that `speed.py` runs."""
