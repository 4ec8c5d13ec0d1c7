"""Which conditions each benchmark has, how its images are framed, and how its rows are scored."""
