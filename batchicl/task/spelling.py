"""Differences in spelling that people do not mean. Python and the commands both go by these rules."""

import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Collection, Iterable
from difflib import SequenceMatcher
from itertools import islice, product
from typing import Any

# Far above any column's title or class's label.
_LONGEST_NAME = 10_000
# As people type them, and as spreadsheets in other languages spell true and false.
_TRUE = "true wahr vrai verdadero vero verdadeiro waar prawda pravda sant sand sann tosi igaz doğru истина"
_FALSE = "false falsch faux falso onwaar fałsz nepravda falskt falsk usann epätosi hamis yanlış yanliş ложь"  # noqa: RUF001
_TICKS = "\N{CHECK MARK}\N{HEAVY CHECK MARK}\N{BALLOT BOX WITH CHECK}\N{WHITE HEAVY CHECK MARK}\N{SQUARE ROOT}"
_YES = {"1", "1.0", "yes", "y", "x", *_TRUE.split(), *_TICKS}
_NO = {"", "0", "0.0", "no", "n", *_FALSE.split(), *"\N{BALLOT X}\N{HEAVY BALLOT X}\N{BALLOT BOX}\N{CROSS MARK}"}
# Shorter words often differ in one letter on purpose, and so do numbers of any length.
_MIN_LETTERS = 4
# In a label this long, two slips are likelier than another meaning.
_LONG_LABEL = 16
# More new labels than this are the wrong column, and no slip.
_MOST_COMPARED = 200


def tidy(text: str) -> str:
    """Strip the text and normalise line ends and no-break spaces, which vary with the program that wrote it."""
    return text.strip().replace("\r\n", "\n").replace("\r", "\n").replace("\N{NO-BREAK SPACE}", " ")


def compose(text: str) -> str:
    """Normalise to NFC, the form that LMs mostly saw in training."""
    return unicodedata.normalize("NFC", text)


def plain(name: Any) -> str:
    """Normalise a name for comparison, ignoring letter case and extra spaces."""
    text = str(name)
    return text if len(text) > _LONGEST_NAME else " ".join(unicodedata.normalize("NFKC", text).split()).casefold()


def shorten(cell: Any, length: int = 40) -> Any:
    """Truncate a long string for use in a message."""
    return cell[: length - 3] + "..." if isinstance(cell, str) and len(cell) > length else cell


def flag_of(cell: Any) -> bool | None:
    """Read a cell of a 0/1 label column as a boolean. A blank is False, and anything unrecognised is None."""
    word = "" if cell is None or str(cell) in ("nan", "<NA>") else plain(cell).removesuffix("\N{VARIATION SELECTOR-16}")
    return word in _YES if word in _YES | _NO else None


def label_key(label: Any) -> str:
    return plain(label).removesuffix(".")


def usual_spellings(labels: Iterable[str], place: str) -> dict[str, str]:
    """Map each label to its commonest variant in case, spaces or a final full stop, whatever the row order."""
    counts = Counter(labels)
    ranked = sorted(counts, key=lambda label: (counts[label], -len(label), label))
    commonest = {label_key(label): label for label in ranked}
    usual = {label: commonest[label_key(label)] for label in counts}
    # A composed and a decomposed accent look the same, so there is nothing to tell.
    told = [f"{shorten(old)!r} as {shorten(new)!r}" for old, new in usual.items() if compose(old) != compose(new)]
    if told:
        warnings.warn(f"In {place}, reading the label {', '.join(told[:8])}.", stacklevel=2)
    return usual


def check_new_labels(labels: Iterable[Any], classes: Collection[Any], meant: Collection[Any], what: str) -> None:
    """Refuse a new label that looks like a misspelling of a class, unless it is listed in `meant`."""
    names = [name for name in classes if isinstance(name, str)]
    new = (label for label in dict.fromkeys(labels) if isinstance(label, str) and label not in classes)
    for label, name in product(islice(new, _MOST_COMPARED), names):
        if label not in meant and _is_slip(label, name):
            raise ValueError(
                f"{what} {shorten(label)!r} is not a class, but {shorten(name)!r} is. Correct it, or if it is a "
                f"class of its own, pass new_classes=[{shorten(label)!r}] (--new-class on the command line)."
            )


def _is_slip(label: str, name: str) -> bool:
    first, second = (re.split(r"[\s_-]+", label_key(text)) for text in (label, name))
    if "".join(first) == "".join(second):
        return True
    differing = set(first) ^ set(second)
    if any(re.search(r"\d", word) for word in differing) or max(map(len, differing), default=0) < _MIN_LETTERS:
        return False
    letters = SequenceMatcher(None, "".join(first), "".join(second), autojunk=False)
    longest = max(map(len, ("".join(first), "".join(second))))
    slips = longest - sum(block.size for block in letters.get_matching_blocks())
    # Two letters before a word may well negate it, as in "unblock".
    has_prefix = any(word[2:] in differing for word in differing)
    return slips <= (2 if longest >= _LONG_LABEL and not has_prefix else 1)
