"""Figures from stored rows, and the pairing of two runs' rows. Nothing here needs torch."""
