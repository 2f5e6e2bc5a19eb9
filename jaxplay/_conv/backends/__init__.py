"""The ways to run a convolution. `select.py` says what each module provides."""
