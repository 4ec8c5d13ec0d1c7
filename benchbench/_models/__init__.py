"""Loading of the model that the user names, and the choice of its preprocessing.

Start at `load`, which picks a loader from `sources`. Every loader returns a `LoadedModel`. For a file of bare
weights, `checkpoint` reads the file and `identify` finds the architecture.
"""
