"""Markdown rankings from a folder of results."""
