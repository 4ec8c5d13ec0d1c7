"""Preparation of a loaded model for evaluation. Start at `steps`, which calls the others in order."""
