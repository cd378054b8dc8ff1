"""Immutable, validated descriptions of a domain, a model and its data."""
