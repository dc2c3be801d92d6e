"""A check's stamp, which tells the classes that there were when it was made.

"None fits" says nothing of a class that came later. A stamp is one short word, which no spreadsheet reformats.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from batchicl.app.common.class_list import Classes
from batchicl.task.spelling import label_key, plain
from batchicl.utils.hashing import digest_of

# Even among 200 classes, a new one shares its code with an old one only once in 5,000 times.
CODE_DIGITS = 5
_CODE = f"[0-9a-f]{{{CODE_DIGITS}}}"
# A letter that is no digit of a code keeps a spreadsheet from taking the stamp for a number.
_PREFIX = "k"

Codes = frozenset[str]


def code_of(name: Any) -> str:
    """Return the short hash that stands for a class in a stamp."""
    return digest_of(label_key(name))[:CODE_DIGITS]


def stamp_of(codes: Iterable[str]) -> str:
    """Return the stamp for the classes with these codes."""
    return _PREFIX + "".join(sorted(set(codes)))


def read_stamp(cell: Any) -> Codes | None:
    """Return the codes of a stamp's classes, or None if the cell holds no stamp."""
    if not re.fullmatch(f"{_PREFIX}({_CODE})*", plain(cell)):
        return None
    return frozenset(re.findall(_CODE, plain(cell)))


def find_known(stamps: Sequence[Codes | None], labels: Sequence[Iterable[Any]], classes: Classes) -> list[Codes]:
    """Return, for each check of one file, the codes of the classes that its author could choose from.

    Checks with one stamp were made together, so each knows the labels that the others were given. Those without a
    stamp know the `classes` that are kept beside the file. A renamed class is known by all of its names.
    """
    listed = frozenset(map(code_of, [*classes.names, *classes.former]))
    known: dict[Codes | None, set[str]] = defaultdict(set)
    for stamp, names in zip(stamps, labels, strict=True):
        known[stamp].update(listed if stamp is None else stamp, map(code_of, names))
    for codes in known.values():
        for names in group_names(classes.lasting_renames()):
            if not codes.isdisjoint(map(code_of, names)):
                codes.update(map(code_of, names))
    frozen = {stamp: frozenset(codes) for stamp, codes in known.items()}
    return [frozen[stamp] for stamp in stamps]


def group_names(renames: Iterable[tuple[str, str]]) -> list[set[str]]:
    """Join the names that renames and merges connect, as keys of labels."""
    groups: list[set[str]] = []
    for pair in renames:
        names = set(map(label_key, pair))
        joined = names.union(*(group for group in groups if group & names))
        groups = [*(group for group in groups if not group & names), joined]
    return groups
