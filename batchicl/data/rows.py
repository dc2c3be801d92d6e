"""Labelled rows, and the ways to take, split and join them."""

import json
import random
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from batchicl.task.inputs import as_several
from batchicl.task.kinds import TaskKind
from batchicl.task.template import Fields
from batchicl.utils.hashing import row_digest


class JsonText(str):
    """An object or a list of spans, written as JSON so that it can be counted and sorted like any other label."""


@dataclass(init=False)
class Rows:
    """Texts with their labels, and with their row numbers if they were read from a table."""

    texts: list[dict[str, str]]
    """Each text is a dict from a field's name to its value."""
    labels: list[Any]
    """Each text has a label, or None. Several labels are a set when read from a table, and a tuple in a `TaskData`."""

    def __init__(self, texts: list[dict[str, str]], labels: list[Any], numbers: Iterable[int] = ()) -> None:
        self.texts = texts
        self.labels = labels
        # This is no dataclass field, so that `==` and the cache keys made by `asdict` depend on the content alone.
        self.numbers = list(numbers)
        """Each row has its number in the table that it was read from. The list is empty if there was no table."""

    def __len__(self) -> int:
        return len(self.texts)

    @property
    def given_labels(self) -> list[Any]:
        """The labels as `fit` takes them. Several labels form a set, which is never taken for a row of 0s and 1s."""
        labels = (json.loads(label) if isinstance(label, JsonText) else label for label in self.labels)
        return [set(label) if isinstance(label, tuple) else label for label in labels]

    def field_values(self) -> list[Fields]:
        """Return each text as the values of its fields, without their names."""
        return [tuple(text.values()) for text in self.texts]

    def with_labels(self, labels: list[Any]) -> "Rows":
        """Return the same rows with other labels."""
        return Rows(self.texts, labels, self.numbers)

    def with_fields(self, fields: Sequence[str]) -> "Rows":
        """Return the same rows with other names for their fields."""
        texts = [dict(zip(fields, text.values(), strict=True)) for text in self.texts]
        return Rows(texts, self.labels, self.numbers)

    def take(self, indices: Iterable[int]) -> "Rows":
        """Return the rows at these indices, in that order."""
        indices = list(indices)
        texts = [self.texts[index] for index in indices]
        labels = [self.labels[index] for index in indices]
        numbers = [self.numbers[index] for index in indices] if self.numbers else []
        return Rows(texts, labels, numbers)

    def first(self, count: int) -> "Rows":
        """Return the first `count` rows."""
        return Rows(self.texts[:count], self.labels[:count], self.numbers[:count])

    def in_scope(self) -> "Rows":
        """Return the rows that some class fits, which are those whose label is not None."""
        return self.take(index for index, label in enumerate(self.labels) if label is not None)

    def classes(self) -> list[Any]:
        """Return the distinct labels, sorted."""
        return sorted({label for given in self.in_scope().labels for label in as_several(given)})

    def split(self, kind: TaskKind, share: float, never_held: Collection[str] = ()) -> tuple["Rows", "Rows"]:
        """Hold out this share of each class, and return the remaining rows and the held-out rows, both shuffled.

        The result does not depend on the order of the rows. Copies of a text stay together, and a class always keeps a
        row. `never_held` has the digests of texts that must not be held out.
        """
        digests = [row_digest(text.values()) for text in self.texts]
        groups = list(map(kind.stratum, self.labels))
        order = sorted(range(len(self)), key=lambda row: (digests[row], str(self.texts[row]), str(self.labels[row])))
        sizes = Counter(groups)
        copies = Counter(digests)
        taken = Counter[object]()
        held = set[str]()
        for row in order:
            digest = digests[row]
            group = groups[row]
            quota = min(share * sizes[group] + 0.5, sizes[group] - 1)  # the half rounds to the nearest row
            fits = taken[group] + copies[digest] <= quota
            if fits and digest not in held and digest not in never_held:
                held.add(digest)
                taken[group] += copies[digest]

        # Held-out rows have the lowest digests, so in that order a small class would come first.
        order.sort(key=lambda row: digests[row][::-1])
        remaining = self.take(row for row in order if digests[row] not in held)
        held_out = self.take(row for row in order if digests[row] in held)
        return remaining, held_out

    def mislabelled(self, share: float, chance: random.Random) -> "Rows":
        """Return the rows with this share of them given a wrong label. The last row of a class keeps its label."""
        labels = list(self.labels)
        classes = list(dict.fromkeys(self.labels))
        sizes = Counter(labels)
        left = round(share * len(labels))
        for index in chance.sample(range(len(labels)), len(labels)):
            old = labels[index]
            if left and sizes[old] > 1 and len(classes) > 1:
                labels[index] = chance.choice([label for label in classes if label != old])
                sizes.update({old: -1, labels[index]: 1})
                left -= 1
        return self.with_labels(labels)

    def shuffled_labels(self, chance: random.Random) -> "Rows":
        """Return the same texts with their labels dealt out at random."""
        return self.with_labels(chance.sample(self.labels, len(self)))

    @staticmethod
    def join(parts: Iterable["Rows"]) -> "Rows":
        """Return the rows of all parts in turn. They keep their row numbers only if every row has one."""
        parts = list(parts)
        texts = [text for part in parts for text in part.texts]
        labels = [label for part in parts for label in part.labels]
        numbers = [number for part in parts for number in part.numbers]
        return Rows(texts, labels, numbers if len(numbers) == len(texts) else ())
