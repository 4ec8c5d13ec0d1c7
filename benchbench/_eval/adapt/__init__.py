"""Test-time adaptation, in which a copy of the model learns from a stream of the images that it answers."""
