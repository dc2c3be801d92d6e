"""The classes of a labels file and their keys, which are kept in a small file beside it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from batchicl.task.classes import check_length
from batchicl.task.spelling import label_key
from batchicl.utils.records import read_json, validate


def classes_path(labels_path: Path) -> Path:
    """Return the path of the file that keeps the classes of a labels file."""
    return labels_path.with_name(f"{labels_path.stem}.classes.json")


def name_key(name: object) -> str:
    """Return what two spellings of one class's name have in common. A model reads an underscore as a space."""
    return label_key(str(name).replace("_", " "))


@dataclass(frozen=True)
class Classes:
    """The classes that a user can choose from while labelling, with the history of their names."""

    kind: str | None = None
    """The kind of the task, which a file with no answer yet could not show."""
    by_key: tuple[str | None, ...] = ()
    """The names in the order of their keys on the page, from 1. A class that is merged or deleted leaves a gap for the
    next new one, so that no other key moves."""
    former: tuple[str, ...] = ()
    """Names that were given up, which `--classes` must not bring back."""
    renamed: tuple[tuple[str, str], ...] = ()
    """The old and the new name of each rename or merge, so that a model and other checks may keep the old one."""

    @classmethod
    def read_beside(cls, labels_path: Path) -> Self:
        """Read the classes that are kept beside a labels file. There are none if that file has no list yet."""
        path = classes_path(labels_path)
        return validate(cls, read_json(path), path) if path.exists() else cls()

    @property
    def names(self) -> list[str]:
        """The names of the classes, without the gaps."""
        return [name for name in self.by_key if name is not None]

    def lasting_renames(self) -> list[tuple[str, str]]:
        """List the renames whose old name has not been given to a class again, and so can mean no other."""
        in_use = set(map(label_key, self.names))
        return [(old, new) for old, new in self.renamed if label_key(old) not in in_use]

    def spell(self, name: object) -> str:
        """Return a name as its class spells it. The name of a new class only has its spacing tidied."""
        name = " ".join(str(name).split())
        if not name:
            raise ValueError("A class needs a name.")
        check_length(name, "The name")
        if name in self.by_key:
            return name
        return next((known for known in self.names if name_key(known) == name_key(name)), name)

    def add(self, names: Iterable[object]) -> Self:
        """Return the list with any of these classes that it lacks. Each takes the first free key."""
        classes = self
        for name in dict.fromkeys(names):
            spelled = classes.spell(name)
            if spelled not in classes.by_key:
                free = (*classes.by_key, None).index(None)
                classes = replace(classes, by_key=(*classes.by_key[:free], spelled, *classes.by_key[free + 1 :]))
        return classes

    def without(self, name: str) -> Self:
        """Return the list without a class, whose name becomes a former one."""
        if name not in self.by_key:
            raise ValueError(f"There is no class {name!r}.")
        by_key = tuple(None if other == name else other for other in self.by_key)
        return replace(self, by_key=by_key, former=(*self.former, name))

    def add_unless_former(self, names: Iterable[str]) -> Self:
        """Add the classes as `add` does, except those whose names were given up."""
        former = set(map(name_key, self.former))
        return self.add(name for name in names if name_key(name) not in former)

    def rename(self, old: str, new: str) -> tuple[Self, str]:
        """Return the list with a class renamed, and the new name's spelling.

        If another class has that name, the two merge.
        """
        if old not in self.by_key:
            raise ValueError(f"There is no class {old!r}.")
        others = replace(self, by_key=tuple(None if name == old else name for name in self.by_key))
        new = others.spell(new)
        by_key = others.by_key if new in others.by_key else [new if name == old else name for name in self.by_key]
        renamed = (*self.renamed, (old, new))
        return replace(self, by_key=tuple(by_key), former=(*self.former, old), renamed=renamed), new
