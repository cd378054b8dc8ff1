"""Derivatives of the propagators with respect to the generator."""
