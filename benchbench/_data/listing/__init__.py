"""Locating a data set, and building the index of its images."""
