"""Labelled rows, and the ways to take, split and join them."""

import json
import random
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from batchicl.task.inputs import as_several
from batchicl.task.kinds import TaskKind
from batchicl.utils.hashing import row_digest


class JsonText(str):
    """An answer that stands for an object or for spans. Unlike those, it can be counted and sorted."""


@dataclass(frozen=True)
class Rows:
    texts: list[dict[str, str]]
    labels: list[Any]

    def __len__(self) -> int:
        return len(self.texts)

    @property
    def given_labels(self) -> list[Any]:
        """For `fit`. As sets, several labels are never taken for a matrix of 0s and 1s."""
        labels = (json.loads(label) if isinstance(label, JsonText) else label for label in self.labels)
        return [set(label) if isinstance(label, tuple) else label for label in labels]

    def take(self, indices: Iterable[int]) -> "Rows":
        indices = list(indices)
        return Rows([self.texts[index] for index in indices], [self.labels[index] for index in indices])

    def first(self, count: int) -> "Rows":
        return Rows(self.texts[:count], self.labels[:count])

    def in_scope(self) -> "Rows":
        """Without those that no class fits."""
        return self.take(index for index, label in enumerate(self.labels) if label is not None)

    def classes(self) -> list[Any]:
        return sorted({label for given in self.in_scope().labels for label in as_several(given)})

    def split(self, kind: TaskKind, share: float, never_held: Collection[str] = ()) -> tuple["Rows", "Rows"]:
        """The rest, and this share of each class, whatever the rows' order. Copies of a text stay together.

        `never_held` has the digests of texts that must be among the rest. Both parts are shuffled.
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
            fits = taken[group] + copies[digest] <= min(share * sizes[group] + 0.5, sizes[group] - 1)
            if fits and digest not in held and digest not in never_held:
                held.add(digest)
                taken[group] += copies[digest]
        # Held-out rows have the lowest digests, so in that order a small class would come first.
        order.sort(key=lambda row: digests[row][::-1])
        rest, part = (self.take(row for row in order if (digests[row] in held) == side) for side in (False, True))
        return rest, part

    def mislabelled(self, share: float, chance: random.Random) -> "Rows":
        """With this share of the rows given another label. A label's last row keeps it, so no class is lost."""
        labels = list(self.labels)
        classes = list(dict.fromkeys(self.labels))
        sizes = Counter(labels)
        left = round(share * len(labels))
        for index in chance.sample(range(len(labels)), len(labels)):
            if left and sizes[old := labels[index]] > 1 and len(classes) > 1:
                labels[index] = chance.choice([label for label in classes if label != old])
                sizes.update({old: -1, labels[index]: 1})
                left -= 1
        return Rows(self.texts, labels)

    def shuffled_labels(self, chance: random.Random) -> "Rows":
        return Rows(self.texts, chance.sample(self.labels, len(self)))

    @staticmethod
    def join(parts: Iterable["Rows"]) -> "Rows":
        parts = list(parts)
        return Rows([text for part in parts for text in part.texts], [y for part in parts for y in part.labels])
