"""The filter of a stream: one observation at a time."""
