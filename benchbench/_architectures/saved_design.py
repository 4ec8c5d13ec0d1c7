"""Recognition of a variant from the keys and shapes of its state dict."""

import re
from collections.abc import Mapping
from typing import Any

_Shapes = Mapping[str, tuple[int, ...]]

OVERLAP_KEY = "patch_embed.proj.overlap"
_STEM_KEY = "patch_embed.proj.weight"
_CONV_FFN_KEY = re.compile(r".*\.mlp\.(dwconv|router)\.(weight|bias)")


def without_additions(shapes: _Shapes) -> tuple[_Shapes, dict[str, Any]]:
    """Return the stock network's shapes, and the options that would turn it into this variant.

    Neither is checked against a real architecture.
    """
    stock = {key: shape for key, shape in shapes.items() if not _CONV_FFN_KEY.fullmatch(key)}
    options: dict[str, Any] = {"conv_ffn": True} if len(stock) < len(shapes) else {}
    if router := next((shape for key, shape in shapes.items() if key.endswith(".mlp.router.bias")), None):
        options["conv_ffn_experts"] = router[0]
    if (marker := stock.pop(OVERLAP_KEY, None)) and (stem := stock.get(_STEM_KEY)):
        options["overlap"] = marker[0]
        stock[_STEM_KEY] = (*stem[:2], *(side - 2 * marker[0] for side in stem[2:]))
    return stock, options
