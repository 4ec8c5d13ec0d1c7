"""Readers for the small files that people write by hand: tables, TOML and class lists."""
