"""Identification of the timm or torchvision architecture that a state dict belongs to.

`match` looks up the weights' signature in the `index`, and `fit` confirms each hit against the real network.
If nothing fits, `errors` explains why.
"""
