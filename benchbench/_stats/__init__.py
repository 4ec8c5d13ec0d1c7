"""Statistics: pure functions of per-image outcomes, in fractions and not percent."""
