"""Downloading of data sets, and verification of copies."""
