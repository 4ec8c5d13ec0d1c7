"""The benchmarks: which images a model sees, under which conditions, and the names of its metrics."""
