"""Turns a caller's objects into the arrays, bags and scalars that kernels read."""
