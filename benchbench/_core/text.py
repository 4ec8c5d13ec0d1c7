"""Text for messages and shared files: names, counts, sizes and attack budgets, made safe to show."""

import difflib
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

# Control characters, and the surrogates that stand for undecodable bytes in file names.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
# The first character of what GitHub Actions, Azure Pipelines or TeamCity would run.
_CI_COMMAND = re.compile(r"(?<![\w:]):(?=:\S)|#(?=#(?:vso|teamcity)?\[)")
_URL_OR_PATH = re.compile(
    r"(?P<scheme>\b[a-z][a-z0-9+.-]*://)(?:[^\s/]*@)?(?P<place>[^\s?#'\"]*)(?:[?#][^\s'\")]*[^\s'\").,:;])?"
    r"|(?<![^\s'\"`(\[=,:])(?:/|[A-Za-z]:[\\/])(?:[^\s/\\'\"`]+(?: [A-Z0-9][\w-]*)*(?: [\w-]+)?[\\/]+)+",
)
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{20,}")


def printable(text: str) -> str:
    """Spell out characters that would steer a terminal or a CI log, or cannot be written as UTF-8."""
    return _CI_COMMAND.sub(lambda match: f"\\x{ord(match[0]):x}", _without_controls(text))


def _without_controls(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def some_of(items: Iterable[object], limit: int = 5) -> str:
    """Join the first `limit` items with commas, and say how many more there are."""
    names = [str(item) for item in items]
    rest = len(names) - limit
    return ", ".join(names[:limit]) + (f" and {rest:,} more" if rest > 0 else "")


def all_of(names: Sequence[str]) -> str:
    """Return text such as 'a, b and c'."""
    return " and ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))


def counted(number: int, noun: str) -> str:
    """Return text such as '1 image' or '1,000 images'."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return a 'Did you mean' sentence with a leading space, or '' if no known name is close."""
    close = difflib.get_close_matches(name.lower(), list(known), n=3, cutoff=0.7)
    return f" Did you mean {' or '.join(close)}?" if close else ""


def loosely(name: str) -> str:
    """Return a name without case or separators, so that ImageNet-C, imagenet_c and imagenetc are equal."""
    return re.sub(r"[-_ ]", "", name).lower()


def natural_key(text: str) -> list[str | int]:
    """Return a sort key that reads digits as numbers, so that epoch9 comes before epoch10."""
    return [int(part) if odd % 2 else part for odd, part in enumerate(re.split(r"([0-9]+)", text.lower()))]


def composed(name: str) -> str:
    """Return a file name in printable NFC form, which is the same on macOS as on other systems."""
    return _without_controls(unicodedata.normalize("NFC", name))


def in_bytes(size: int) -> str:
    """Return a size as text such as '1.5 GB'."""
    for unit, step in (("GB", 10**9), ("MB", 10**6)):
        if size >= step:
            return f"{size / step:,.1f} {unit}"
    return counted(size, "byte")


def read_eps(text: str) -> float:
    """Parse an attack's budget, such as 0.5 or 8/255. It raises ValueError for anything else."""
    top, is_fraction, bottom = text.partition("/")
    try:
        value = float(top) / (float(bottom) if is_fraction else 1)
    except (ValueError, ZeroDivisionError):
        value = math.nan
    if not 0 <= value < math.inf:
        raise ValueError("give a number from 0 up, such as 0.5 or 8/255")
    return abs(value)


def eps_text(eps: float) -> str:
    """Return short text that `read_eps` parses to the same number.

    Random seeds are derived from this text, so changing it changes the results of attacks.
    """
    for text in (f"{eps:g}", f"{eps * 255:g}/255"):
        if read_eps(text) == eps:
            return text
    return repr(eps)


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
