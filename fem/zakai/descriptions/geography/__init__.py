"""Coasts and positions on the Earth, on a map in kilometres."""
