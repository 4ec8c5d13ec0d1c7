"""The reading and writing of a run folder. docs/formats.md describes the formats."""
