"""Readers of folders, archives and tables, behind one interface."""
