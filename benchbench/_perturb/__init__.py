"""Changes to pixels, made after geometry and before normalisation."""
