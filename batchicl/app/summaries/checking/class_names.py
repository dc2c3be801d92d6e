"""Which class each label of the checks means, across renames, merges and slips of the hand."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from difflib import get_close_matches
from typing import Any

from batchicl.app.summaries.checking.files import Check, CheckFile
from batchicl.app.summaries.checking.stamps import code_of, group_names
from batchicl.data.labels_sheet import NONE_FITS, list_places
from batchicl.task.inputs import format_list
from batchicl.task.numbers import number_of
from batchicl.task.spelling import flag_of, label_key, shorten

# A word that was typed for this many texts is no slip, and leaving those checks out would bend every share.
MEANT_FROM_CHECKS = 3
_WORDS_FOR_NONE = ("none", NONE_FITS)


class ClassNames:
    """The classes of a summary, and the class that each label in some files of checks means.

    A renamed class goes by the model's name for it. Classes of the model that were merged go by the newest name.
    """

    def __init__(self, model_classes: Sequence[Any], files: Sequence[CheckFile], declared: Collection[str]) -> None:
        """Settle every label in the files. `declared` are labels that the user has said to be classes."""
        self.model_classes = list(model_classes)
        self.merged: dict[Any, Any] = {}
        """The class that each of the model's merged classes counts as."""
        self.notes: list[str] = []
        self._class_of: dict[str, Any] = {label_key(name): name for name in model_classes}
        self._aliases: dict[Any, set[str]] = defaultdict(set)
        self._added: list[Any] = []
        self._follow_renames(files)
        self._read_strangers(files, declared)

    @property
    def classes(self) -> list[Any]:
        """List the model's classes, and then those that only the checks have."""
        own = (self.merged.get(name, name) for name in self.model_classes)
        return list(dict.fromkeys([*own, *self._added]))

    def read(self, check: Check) -> frozenset[Any] | None:
        """Return the classes of an answer, or None if one of its labels is no class."""
        names = check.names or ()
        if any(label_key(name) not in self._class_of for name in names):
            return None
        return frozenset(self._match(name) for name in names) - {None}

    def added_since(self, check: Check) -> tuple[Any, ...]:
        """Return the classes that did not exist, under any name, when the check was made."""
        return tuple(name for name in self.classes if not any(map(check.knows, [name, *self._aliases[name]])))

    def _match(self, name: Any) -> Any:
        """Return a label's class.

        An exact match wins, since a model may have two classes that differ only in their capitals.
        """
        if isinstance(name, str) and name in self.model_classes:
            return self.merged.get(name, name)
        return self._class_of[label_key(name)]

    def _follow_renames(self, files: Sequence[CheckFile]) -> None:
        renames = sorted({pair for file in files for pair in file.classes.lasting_renames()})
        given_up = {label_key(old) for old, _ in renames}
        used = {label_key(name) for file in files for check in file.checks for name in check.names or ()}
        for group in group_names(renames):
            pairs = [(old, new) for old, new in renames if label_key(old) in group]
            newest = min((new for _, new in pairs), key=lambda name: (label_key(name) in given_up, name))
            own = [name for name in self.model_classes if label_key(name) in group]
            name = own[0] if len(own) == 1 else self._class_of.get(label_key(newest), newest)
            if not own and group.isdisjoint(used):
                continue
            self._class_of |= dict.fromkeys(group, name)
            self._aliases[name] = group
            if not own:
                self._added.append(name)
                self.notes.append(f"{_quote(name)} is no class of the model, and has a share from the checks alone.")
            if len(own) > 1:
                self.merged |= dict.fromkeys(own, name)
            if len(own) > 1 or group & used - {label_key(name)}:
                steps = ", and ".join(f"{_quote(old)} became {_quote(new)}" for old, new in pairs)
                self.notes.append(f"On the check page, {steps}. They count as one class, shown as {_quote(name)}.")

    def _read_strangers(self, files: Sequence[CheckFile], declared: Collection[str]) -> None:
        """Settle and report each label that the model lacks."""
        listed = {label_key(name) for name in (*declared, *(name for file in files for name in file.classes.names))}
        uses: dict[str, list[tuple[Any, Check]]] = defaultdict(list)
        for check in (check for file in files for check in file.checks):
            for name in check.names or ():
                if label_key(name) not in self._class_of:
                    uses[label_key(name)].append((name, check))
        for key, found in sorted(uses.items()):
            name = min((name for name, _ in found), key=str)
            checks = [check for _, check in found]
            places = list_places(check.place for check in checks)
            is_offered = key in listed or any(code_of(name) in (check.stamp or ()) for check in checks)
            is_repeated = len({check.key for check in checks}) >= MEANT_FROM_CHECKS and any(map(str.isalnum, key))
            same = self._find_same_value(name)
            if same is not None:
                self._class_of[key] = self.merged.get(same, same)
            elif key in _WORDS_FOR_NONE and not is_offered:
                self._class_of[key] = None
                self.notes.append(f"The label {_quote(name)} is read as saying that no class fits: {places}.")
            elif is_offered or is_repeated:
                self._class_of[key] = name
                self._added.append(name)
                self.notes.append(
                    f"{_quote(name)} is no class of the model, and has a share from the checks alone: {places}. "
                    f"{self._suggest_class(key, files)}"
                )
            else:
                self.notes.append(
                    f"{_quote(name)} is no class of the model, so its checks are left out: {places}. "
                    f"{self._suggest_class(key, files)} Mend the label, or if it is a class, name it with --new-class."
                )

    def _find_same_value(self, name: Any) -> Any:
        """Return the model's class that has the same value, if any.

        A spreadsheet or pandas may write 1 as 1.0, and true in another language.
        """
        by_key = {label_key(each): each for each in self.model_classes}
        if by_key.keys() <= {"true", "false"}:
            return by_key.get(label_key(flag_of(name)))
        number = number_of(str(name), ".")
        same = [each for each in self.model_classes if number is not None and number_of(str(each), ".") == number]
        return same[0] if len(same) == 1 else None

    def _suggest_class(self, key: str, files: Sequence[CheckFile]) -> str:
        """Name the nearest class, and any that the label may have taken the place of."""
        by_key = {label_key(name): name for name in self.model_classes}
        (nearest,) = get_close_matches(key, by_key, n=1, cutoff=0)
        advice = f"The nearest class is {_quote(by_key[nearest])}."
        labels_of = [{label_key(name) for check in file.checks for name in check.names or ()} for file in files]
        beside = {self._class_of.get(other) for labels in labels_of if key in labels for other in labels}
        if absent := [name for name in self.model_classes if self.merged.get(name, name) not in beside]:
            advice += (
                f" No check beside it has {_list_names(absent)}: if it is a new name for such a class, write the "
                "model's name, or the shares and changes of both are wrong."
            )
        return advice


def _quote(name: Any) -> str:
    return repr(shorten(name))


def _list_names(names: Iterable[Any]) -> str:
    return format_list(list(map(_quote, names)), 5)


def describe_answer(classes: Collection[Any]) -> str:
    """List an answer's classes for a message."""
    return _list_names(sorted(classes, key=str)) or "none"
