"""The `zakai` command: case file in, result folder out."""
