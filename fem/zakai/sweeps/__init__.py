"""The forward and backward sweeps, and the control of their error."""
