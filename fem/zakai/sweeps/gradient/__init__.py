"""The gradient of the log-evidence."""
