"""Networks that timm lacks, and variants of those it has. Importing this package registers them with timm."""

from benchbench._architectures import combined, cvt, pvt_v1, rbformer, small_resnet
from benchbench._architectures.factory import create_model

__all__ = ["combined", "create_model", "cvt", "pvt_v1", "rbformer", "small_resnet"]
