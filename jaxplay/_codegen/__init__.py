"""Compiles a JAX function of scalars into C++. It knows no operation."""
