"""Pure functions of per-image outcomes. Everything here is a fraction, not a percentage."""
