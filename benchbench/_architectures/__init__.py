"""Networks that timm lacks, and variants of those that it has.

Importing the package registers them with timm. "Stock" means a timm network before any variant's option is
applied. A network that a user has pickled names the modules and classes here, so they must keep their names.
"""

from benchbench._architectures import cifar_resnet, cvt, pvt_v1, small_resnet
from benchbench._architectures.factory import create_model
from benchbench._architectures.rbformer import network as rbformer_network

__all__ = ["cifar_resnet", "create_model", "cvt", "pvt_v1", "rbformer_network", "small_resnet"]
