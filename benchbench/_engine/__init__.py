"""The one loop in which a model meets a condition and leaves one row per image."""
