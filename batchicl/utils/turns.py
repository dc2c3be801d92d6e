"""Taking items from their groups in turn, so that any first few of them are balanced over the groups."""

from collections import Counter
from collections.abc import Hashable, Iterable


def take_turns(items: Iterable[int], groups: Iterable[Hashable]) -> dict[int, int]:
    """Map each item to its turn, which is its place within its group. `groups` has the group of each item.

    The keys are sorted by turn: each group's first item, then each group's second, and so on. Within a turn, the items
    keep their order.
    """
    seen: Counter[Hashable] = Counter()
    turns = {}
    for item, group in zip(items, groups, strict=True):
        turns[item] = seen[group]
        seen[group] += 1
    return dict(sorted(turns.items(), key=lambda pair: pair[1]))
