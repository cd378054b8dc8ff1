"""The smoother of a path as a pair of pathwise fields, and as an optimal control."""
