"""Reference solutions: filters and smoothers that are known exactly."""
