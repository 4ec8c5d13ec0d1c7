"""Networks that timm lacks, and variants of those that it has.

Importing the package registers them with timm. "Stock" means a timm network before any variant's option is
applied.
"""

from benchbench._architectures import cifar_resnet, combined, cvt, pvt_v1, rbformer, small_resnet
from benchbench._architectures.factory import create_model

__all__ = ["cifar_resnet", "combined", "create_model", "cvt", "pvt_v1", "rbformer", "small_resnet"]
