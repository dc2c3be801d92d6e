"""The renaming of classes that --rename-class and --retire-class ask for."""

import warnings
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from batchicl.data.labelled import as_known
from batchicl.data.typed_labels import with_typed_keys
from batchicl.saved.folder import SavedFolder
from batchicl.task.renaming import Renaming
from batchicl.task.task import Task


class Renamed(NamedTuple):
    """The task and the save after the flags' renaming, which is None if they ask for none."""

    task: Task
    saved: SavedFolder | None
    renaming: Renaming | None


def rename_classes(flags: Namespace, task: Task, saved: SavedFolder | None) -> Renamed:
    """Apply the flags to the task that was read, and to the save, whose calibration rows have the old names too."""
    if not (flags.rename_class or flags.retire_class):
        return Renamed(task, saved, None)
    if task.kind.generates:
        raise ValueError("--rename-class and --retire-class are for labels and spans. Generation has no classes.")
    from batchicl.lm_model import renaming_for

    known = list(task.classes)
    if saved and saved.config.task:
        calibration = saved.calibration()
        known += [*(saved.config.task.classes or ()), *(calibration.labels if calibration else ())]
    known = list(dict.fromkeys(known))
    renaming = Renaming.read(_read_renames(flags, known), known, flags.new_class, bool(task.spec.levels))

    change = renaming_for(task, flags.aggregator, saved, renaming, flags.trust_remote_code)
    renamed = change.of_task(task)
    if remark := change.describe_retired(task):
        warnings.warn(remark, stacklevel=2)
    return Renamed(renamed, saved and change.of_save(saved), renaming)


def _read_renames(flags: Namespace, known: Sequence[Any]) -> dict[Any, Any]:
    """Return the flags as the dict that `rename_classes` takes, in the type and spelling of the `known` classes."""
    pairs: list[tuple[str, Any]] = [_split_pair(given, known) for given in flags.rename_class or ()]
    pairs += [(name.strip(), None) for name in flags.retire_class or ()]
    renames: dict[Any, Any] = {}
    for typed, new in pairs:
        (old,) = as_known([typed], known)
        if new is not None and not isinstance(known[0], str):
            with suppress(ValueError):  # numbers may all be given names instead
                (new,) = with_typed_keys({new: None}, known)
        if renames.setdefault(old, new) != new:
            raise ValueError(f"The class {old!r} is renamed or retired twice. To split it, relabel its examples.")
    return renames


def _split_pair(given: str, known: Sequence[Any]) -> tuple[str, str]:
    """Split OLD=NEW. A name may itself hold an equals sign, so the split is made where a class stands before it."""
    splits = [(given[:at].strip(), given[at + 1 :].strip()) for at, sign in enumerate(given) if sign == "="]
    splits = [(old, new) for old, new in splits if old and new]
    if not splits:
        raise ValueError(f"Write --rename-class as OLD=NEW, not {given!r}. To retire a class, use --retire-class.")
    return next((split for split in splits if as_known([split[0]], known)[0] in known), splits[0])
