"""Paths drawn from a smoother or from a conditioned process."""

from zakai.methods.paths.results import Paths, check_request

__all__ = ["Paths", "check_request"]
