"""Tracks on a coast: modes, the time spent, credible regions and the map."""
