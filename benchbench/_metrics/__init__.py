"""These modules turn stored rows into figures, and pair the rows of two runs. They need no torch."""
