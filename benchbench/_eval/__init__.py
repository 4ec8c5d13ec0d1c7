"""Evaluation of models on benchmarks, with the rows written to a run folder."""
