"""The training and held-out images: their listing, and their loading in batches."""
