"""Training of classifiers from recipes, for `benchbench train`.

Start with `run.train`. It takes a `Recipe`, builds a `Trainer` and a training method, and hands them to the
`Loop`. A step is one optimiser update. Its batch is split into micro-batches over the ranks and over gradient
accumulation, and each micro-batch gets one forward and backward pass. `methods` says how to add a method.
"""
