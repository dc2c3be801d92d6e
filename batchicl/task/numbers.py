"""Numbers as people write them."""

import re
from collections.abc import Iterable

_DIGITS = {
    ".": r"(?:[1-9]\d{0,2}(?:[, \u00a0\u202f']\d{3})+|\d+)(?:\.\d+)?|\.\d+",
    ",": r"(?:[1-9]\d{0,2}(?:[. \u00a0\u202f']\d{3})+|\d+)(?:,\d+)?",
}
# A float holds no more exactly.
_MAX_DIGITS = 15


def number_of(text: str, point: str = ".") -> int | float | None:
    """None unless the text is one number. Where its own form does not show the decimal mark, that is `point`."""
    digits = text.strip().replace("\N{MINUS SIGN}", "-")
    sign, digits = (-1, digits[1:]) if digits.startswith("-") else (1, digits.removeprefix("+"))
    for mark in sorted(_DIGITS, key=point.__ne__):
        if re.fullmatch(_DIGITS[mark], digits) and sum(map(str.isdigit, digits)) <= _MAX_DIGITS:
            whole, has_mark, decimals = re.sub(rf"[^\d{mark}]", "", digits).partition(mark)
            return sign * (float(f"{whole}.{decimals}") if has_mark else int(whole))
    return None


def decimal_mark(texts: Iterable[str]) -> str:
    """The one that most of these numbers show."""
    votes = [mark for text in texts for mark, pattern in _DIGITS.items() if re.fullmatch(pattern, text.strip(" +-"))]
    return max(_DIGITS, key=votes.count)
