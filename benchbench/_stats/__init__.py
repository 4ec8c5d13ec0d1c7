"""This package holds the statistics: pure functions of per-image outcomes, in fractions and not percent."""
