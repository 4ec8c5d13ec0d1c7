"""`benchbench compare`, which sets several runs side by side.

`find_runs` finds and names the rows, and `pairing` pairs each with the first. `tables`, `paper`, `plots` and
`records` present the outcome, and `comparison` holds the public class.
"""
