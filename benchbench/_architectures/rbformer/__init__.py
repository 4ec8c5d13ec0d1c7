"""The RBFormer family of Cheng et al. (arXiv 2309.13245).

Importing the package registers the family with timm. docs/rbformer.md explains the paper's names for the
parts.
"""

from benchbench._architectures.rbformer.registry import NAMES

__all__ = ["NAMES"]
