"""The sweeps for many paths of the data at once."""
