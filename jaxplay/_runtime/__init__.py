"""Devices, kernel compilation, launch plans and partitioning. Knows no operation."""
