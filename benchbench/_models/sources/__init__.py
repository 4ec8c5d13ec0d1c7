"""The loaders, with one module for each source of models. Each returns a `LoadedModel`.

A new source needs a module here, and a branch in `load.py`: in `_source_of` for a name, or `_from_file`.
"""
