"""Readers for data sets that are Python objects, of torch or of Hugging Face's datasets library."""
