"""The benchmarks that come with benchbench. The registry lists them."""
