"""The RBFormer family of Cheng et al. (arXiv 2309.13245). Importing this package registers it with timm."""

from benchbench._architectures.rbformer.registry import NAMES

__all__ = ["NAMES"]
