"""Eigenproblems: of a killed generator, and of a law's Dirichlet form."""
