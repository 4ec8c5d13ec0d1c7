"""From a file to one set of weights and what is recorded about them, without running its code."""
