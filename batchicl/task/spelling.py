"""Differences in spelling that people do not mean. Python and the commands both go by these rules."""

import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Collection, Iterable
from difflib import SequenceMatcher
from itertools import islice, product
from typing import Any

# A longer string is not worth normalising, since it is far longer than any column's title or class's label.
_LONGEST_NAME = 10_000

# Flags are listed as people type them, and as spreadsheets in other languages spell true and false.
_TRUE = "true wahr vrai verdadero vero verdadeiro waar prawda pravda sant sand sann tosi igaz doğru истина"
_FALSE = "false falsch faux falso onwaar fałsz nepravda falskt falsk usann epätosi hamis yanlış yanliş ложь"  # noqa: RUF001
_TICKS = "\N{CHECK MARK}\N{HEAVY CHECK MARK}\N{BALLOT BOX WITH CHECK}\N{WHITE HEAVY CHECK MARK}\N{SQUARE ROOT}"
_YES = {"1", "1.0", "yes", "y", "x", *_TRUE.split(), *_TICKS}
_NO = {"", "0", "0.0", "no", "n", *_FALSE.split(), *"\N{BALLOT X}\N{HEAVY BALLOT X}\N{BALLOT BOX}\N{CROSS MARK}"}
_FLAGS = _YES | _NO

# The next three limits are rough choices, not tuned.
# A misspelled word has at least this many letters. Shorter words often differ in one letter on purpose.
_MIN_LETTERS = 4
# In a label this long, two slips are likelier than another meaning.
_LONG_LABEL = 16
# At most this many new labels are compared with the classes. More suggest the wrong column, and no slip.
_MOST_COMPARED = 200
# A warning names at most this many merged spellings, so that it stays readable.
_MOST_TOLD = 8


def tidy(text: str) -> str:
    """Strip the text and normalise line ends and no-break spaces, which vary with the program that wrote it."""
    return text.strip().replace("\r\n", "\n").replace("\r", "\n").replace("\N{NO-BREAK SPACE}", " ")


def compose(text: str) -> str:
    """Normalise to NFC, the form that LMs mostly saw in training."""
    return unicodedata.normalize("NFC", text)


def plain(name: Any) -> str:
    """Normalise a name for comparison, ignoring letter case and extra spaces."""
    text = str(name)
    if len(text) > _LONGEST_NAME:
        return text
    return " ".join(unicodedata.normalize("NFKC", text).split()).casefold()


def shorten(cell: Any, length: int = 40) -> Any:
    """Truncate a long string for use in a message."""
    return cell[: length - 3] + "..." if isinstance(cell, str) and len(cell) > length else cell


def flag_of(cell: Any) -> bool | None:
    """Read a cell of a 0/1 label column as a boolean. A blank is False, and anything unrecognised is None."""
    if cell is None or str(cell) in ("nan", "<NA>"):
        return False
    word = plain(cell).removesuffix("\N{VARIATION SELECTOR-16}")  # This character may follow an emoji.
    return word in _YES if word in _FLAGS else None


def label_key(label: Any) -> str:
    """Return the key that a label shares with its variants in case, spaces or a final full stop."""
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
        warnings.warn(f"In {place}, reading the label {', '.join(told[:_MOST_TOLD])}.", stacklevel=2)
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
    """Tell whether a new label is likely a misspelling of a class's name."""
    label_words, name_words = (re.split(r"[\s_-]+", label_key(text)) for text in (label, name))
    label_letters = "".join(label_words)
    name_letters = "".join(name_words)
    if label_letters == name_letters:
        return True
    differing = set(label_words) ^ set(name_words)
    # Numbers of any length differ on purpose, as short words do.
    if any(re.search(r"\d", word) for word in differing) or max(map(len, differing), default=0) < _MIN_LETTERS:
        return False

    matcher = SequenceMatcher(None, label_letters, name_letters, autojunk=False)
    length = max(len(label_letters), len(name_letters))
    slips = length - sum(block.size for block in matcher.get_matching_blocks())
    # Two letters before a word may well negate it, as in "unblock".
    has_prefix = any(word[2:] in differing for word in differing)
    allowed_slips = 2 if length >= _LONG_LABEL and not has_prefix else 1
    return slips <= allowed_slips
