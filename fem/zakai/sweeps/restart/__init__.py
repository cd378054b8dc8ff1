"""Checkpoints, from which an interrupted run goes on."""
