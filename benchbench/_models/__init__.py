"""From what the user names to a Classifier."""
