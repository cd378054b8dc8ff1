"""Discrete spaces, generators and their exponentials."""

LANES = 16  # numbers that the kernels work on side by side
