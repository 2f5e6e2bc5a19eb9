"""The ways to run attention. `select.py` says what each module provides."""
