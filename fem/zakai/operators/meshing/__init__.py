"""The cells of a domain: the first mesh, its refinement and its grading."""
