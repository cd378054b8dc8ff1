"""The drawing that the methods share."""
