"""Selectors and switches, by platform."""

from jaxplay.backends import cuda

__all__ = ["cuda"]
