"""Readers of folders, archives, tables and Datasets, with one file for each kind.

`base.py` has their interface, and `open.py` finds the containers of a data set.
"""
