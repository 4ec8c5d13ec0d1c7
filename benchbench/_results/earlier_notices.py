"""The migration of records that were stored before notices had kinds."""

import re
from typing import Any

from benchbench._core.notices import Notice

# What such a doubt is today, by its text. The first match counts, and any other keeps its kind.
_KINDS = {
    r"are byte-identical copies|have transparent pixels|have an EXIF orientation": "note",
    r"^No [\w -]+: ": "warning",
    r"^Left out [\d,]+ file": "left-out",
    r" missing \(|^The data lacks|^Conditions differ in size|lack severities": "missing-files",
    r"training (split|set|images)": "training-images",
    r"hold no value over 4,095": "pixel-range",
    r"seems to have been resized|enlarged and cropped again": "resized",
    r"other outputs for the same image in another batch": "batch-dependent",
}


def with_kinds(fields: Any, **kind_of_list: str) -> Any:
    """Return a stored record's fields with `notices`, made from its lists of texts if it has none.

    A text in several lists takes the kind of the first.
    """
    if not isinstance(fields, dict) or fields.get("notices"):
        return fields
    kinds: dict[str, str] = {}
    for name, kind in kind_of_list.items():
        if isinstance(listed := fields.get(name), list):
            kinds = {text: kind for text in listed if isinstance(text, str)} | kinds
    return fields | {"notices": [_as_today(kind, text, fields) for text, kind in kinds.items()] or None}


def _as_today(kind: str, text: str, fields: dict[str, Any]) -> Notice:
    is_short = fields.get("skipped") and fields.get("coverage") not in ("full", "sample")
    if is_short and text.startswith(("Skipped ", "Conditions differ")):
        return Notice("unreadable", text, accepted=True)  # --skip-unreadable asked for it.
    if kind == "earlier-release":
        kind = next((today for pattern, today in _KINDS.items() if re.search(pattern, text)), kind)
    return Notice(kind, text)
