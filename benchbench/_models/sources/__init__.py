"""The loaders, with one module for each kind of model. Each returns a `LoadedModel`."""
