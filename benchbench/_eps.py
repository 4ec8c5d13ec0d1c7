"""An attack's eps as people write it: 0.5, or 8/255."""

import math


def read_eps(text: str) -> float:
    """Raises ValueError."""
    top, is_fraction, bottom = text.partition("/")
    try:
        value = float(top) / (float(bottom) if is_fraction else 1)
    except (ValueError, ZeroDivisionError):
        value = math.nan
    if not 0 <= value < math.inf:
        raise ValueError("give a number from 0 up, such as 0.5 or 8/255")
    return abs(value)


def eps_text(eps: float) -> str:
    """It reads back as the same number. Seeds are made from it, so a change moves figures."""
    for text in (f"{eps:g}", f"{eps * 255:g}/255"):
        if read_eps(text) == eps:
            return text
    return repr(eps)
