"""What users call: each method is built from the two sweeps."""
