"""The comment by which a comparison's file is known to be benchbench's, and unedited."""

import re
import zlib

_WORDS = "Written by benchbench, which replaces this file only while it matches checksum"
_LINE = re.compile(rf"^(?:<!--|%) {_WORDS} (\w+).*", re.MULTILINE)
# Neither format has comments, so each is known by how it opens.
_CSV_OR_JSON = re.compile(
    r'"run","parameters","gmacs","benchmark",|"model",.*"runs","source","best","notes"'
    r'|\{\s*"format": \d+,\s*"runs": \['
)


def _checksum(text: str) -> str:
    # Git and editors change line ends.
    return f"{zlib.crc32(''.join(text.split()).encode()):08x}"


def sealed(text: str, format: str) -> str:
    """Return the text with a comment that holds its checksum, if its format has comments."""
    seal = f"{_WORDS} {_checksum(text)}."
    if format in ("markdown", "model-card"):
        return f"{text}\n<!-- {seal} -->\n"
    if format in ("latex", "html"):
        body, _, closing = text.rstrip().rpartition("\n")
        return "\n".join([body, f"% {seal}" if format == "latex" else f"<!-- {seal} -->", closing, ""])
    return text


def is_comparison(text: str) -> bool:
    """Return whether a file's text is a comparison as benchbench wrote it."""
    if seal := _LINE.search(text):
        return seal[1] == _checksum(text.replace(seal[0], ""))
    return bool(_CSV_OR_JSON.match(text))
