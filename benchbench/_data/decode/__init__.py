"""Decoding of image files into pixels."""
