"""The Dirichlet eigenproblem: staying inside for ever."""
