"""The path of least energy."""
