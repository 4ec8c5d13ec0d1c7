"""The benchmarks, their registry, and the loading of plug-ins."""
