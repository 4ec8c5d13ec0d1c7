"""The reading and writing of a run folder. docs/results.md describes the formats."""
