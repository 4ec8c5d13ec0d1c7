"""A checkpoint reader that runs none of the code in the file.

`read` opens the file, through `torch_files`, `unpickle` and `plain`. `entries` then picks one network's
weights, `candidates` cleans up their keys, and `metadata` and `producers` collect the saved settings.
"""
