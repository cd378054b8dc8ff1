"""Particles that walk through a domain: free, guided by a Doob transform, or jumping on a chain."""
