"""The migration of records that were stored before notices had kinds."""

from typing import Any

from benchbench._util.notices import Notice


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
    return fields | {"notices": [Notice(kind, text) for text, kind in kinds.items()] or None}
