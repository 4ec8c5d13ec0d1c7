"""Holding a run to rules and to a baseline."""
