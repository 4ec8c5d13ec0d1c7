"""Text for files that people publish, without passwords or the places of their folders."""

import re
from pathlib import Path

_URL_OR_PATH = re.compile(
    r"(?P<scheme>\b[a-z][a-z0-9+.-]*://)(?:[^\s/]*@)?(?P<place>[^\s?#'\"]*)(?:[?#][^\s'\")]*[^\s'\").,:;])?"
    r"|(?<![^\s'\"`(\[=,:])(?:/|[A-Za-z]:[\\/])(?:[^\s/\\'\"`]+(?: [A-Z0-9][\w-]*)*(?: [\w-]+)?[\\/]+)+",
)
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{20,}")


def shareable(text: str) -> str:
    """Return text whose URLs have no user, password or query, and whose paths are not absolute.

    A path under the working folder becomes relative to it. Any other keeps only its last name.
    """
    if (here := Path.cwd()).name:
        text = re.sub(rf"(?<![\w/.]){re.escape(str(here))}[\\/]+", "", text)
    return _HUB_TOKEN.sub("hf_...", _URL_OR_PATH.sub(_shortened, text))


def _shortened(match: re.Match[str]) -> str:
    if match["scheme"] == "file://":
        return f"file://.../{match['place'].rpartition('/')[2]}"
    return match["scheme"] + match["place"] if match["scheme"] else ".../"
