"""Renaming, merging and retiring classes, in a task's examples and in all that the task says of its classes."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from batchicl.task.classes import check_length, default_wording
from batchicl.task.inputs import WrongTypeError, format_list, is_missing, type_name
from batchicl.task.levels import SEPARATOR, classes_under
from batchicl.task.spec import TaskSpec
from batchicl.task.spelling import check_new_labels, shorten
from batchicl.task.task import Task
from batchicl.task.template import Fields


@dataclass(frozen=True)
class Renaming:
    """A renaming gives some classes a new name, or None to retire them. All its changes happen at once.

    Example:
        >>> renaming = Renaming.read({"pending": "transfer", "failed": "transfer"}, ["card", "failed", "pending"])
        >>> renaming.groups(["card", "failed", "pending"])
        {'card': ['card'], 'transfer': ['failed', 'pending']}
    """

    new_names: Mapping[Any, Any]

    @classmethod
    def read(
        cls, renames: Any, known: Sequence[Any], new_classes: Collection[Any] = (), has_levels: bool = False
    ) -> "Renaming":
        """Check a caller's dict against the `known` classes. With `has_levels`, a key may be a branch of their tree."""
        if not isinstance(renames, Mapping):
            raise WrongTypeError("Pass a dict from each class to its new name, or to None to retire it.")
        own_value = {label: label for label in known}
        of_branches = {}
        of_classes = {}
        for old, new in sorted(renames.items(), key=lambda pair: len(str(pair[0]))):  # a deeper branch overrides
            _check_new_name(old, new)
            below = classes_under(old, known) if has_levels else []
            if old not in own_value and not below:
                classes = format_list(list(map(repr, known)))
                raise ValueError(f"There is no class {shorten(old)!r}. The classes are {classes}.")
            if old in own_value:
                of_classes[old] = own_value.get(new, new)
            # A name that is both a class and a branch stands for the branch only where that just gets another name.
            is_same_depth = new is not None and str(new).count(SEPARATOR) == str(old).count(SEPARATOR)
            if old not in own_value or is_same_depth:
                for label in below:
                    of_branches[label] = None if new is None else f"{new}{label.removeprefix(old)}"

        new_names = of_branches | of_classes
        untouched = [label for label in known if label not in new_names]
        check_new_labels(new_names.values(), untouched, [*new_classes, *known], "The new name")
        return cls(new_names)

    def __call__(self, label: Any) -> Any:
        """Return a class's new name, which is None if it is retired."""
        return self.new_names.get(label, label)

    def groups(self, labels: Iterable[Any]) -> dict[Any, list[Any]]:
        """Return the new name of each of these classes that stays, with the classes that get that name."""
        groups = defaultdict(list)
        for label in labels:
            if self(label) is not None:
                groups[self(label)].append(label)
        return dict(groups)

    def of_label(self, label: Any) -> Any:
        """Return a text's new label, which is None if it is retired, or its new set of labels."""
        return set(self.groups(label)) if isinstance(label, set) else self(label)

    def of_task(self, task: Task, fixed_wordings: Collection[str] = (), keeps_texts: bool = False) -> Task:
        """Return the task with its new classes. The summary of any unlabelled texts is left as it is.

        A class that only gets another name keeps a wording that is among `fixed_wordings`. With `keeps_texts`, the
        examples that are removed become off-topic texts.
        """
        self._check_enough_classes(task)
        labels = list(map(self._of_spans if task.kind.has_spans else self.of_label, task.labels))
        kept = [index for index, label in enumerate(labels) if label is not None]
        off_topic = [*task.off_topic, *self.removed_texts(task)] if keeps_texts else task.off_topic

        prior = task.prior
        if isinstance(prior, Mapping):
            shares = prior
            prior = {new: sum(shares[label] for label in old) for new, old in self.groups(shares).items()}

        origins = task.origins
        renamed = replace(task, prior=prior, off_topic=off_topic).with_examples(
            [task.texts[index] for index in kept],
            [labels[index] for index in kept],
            self.of_spec(task.spec, fixed_wordings),
            [origins[index] for index in kept],
        )

        # The mark of a confirmed example is a digest of its label too, so it is made anew.
        old_digests = task.labelled_digests()
        pairs = zip(kept, renamed.labelled_digests(), strict=True)
        confirmed = frozenset(digest for index, digest in pairs if old_digests[index] in task.confirmed)
        return replace(renamed, confirmed=confirmed)

    def of_spec(self, spec: TaskSpec, fixed_wordings: Collection[str] = ()) -> TaskSpec:
        """Return the spec for the new classes. A merged class has the descriptions of all its parts."""
        descriptions = spec.descriptions or {}
        joined = {}
        for new, old in self.groups(sorted(descriptions)).items():
            joined[new] = " ".join(dict.fromkeys(descriptions[label] for label in old))
        return replace(
            spec,
            classes=sorted(self.groups(spec.classes or ()), key=lambda label: (type_name(label), label)),
            label_names=self._label_names(spec, fixed_wordings),
            descriptions=joined,
            label_order=None if spec.label_order is None else self._order(spec.label_order),
        )

    def removed_texts(self, task: Task) -> list[Fields]:
        """Return the texts of the examples that are removed, since their only label is retired."""
        if not task.kind.single_label:
            return []
        return [text for text, label in zip(task.texts, task.labels, strict=True) if self(label) is None]

    def describe_retired(self, task: Task, keeps_texts: bool) -> str | None:
        """Tell the user what becomes of the examples of retired classes, or return None if there are none."""
        retired = [index for index, label in enumerate(task.classes) if self(label) is None]
        count = sum(not set(indices).isdisjoint(retired) for indices in task.members)
        if not count:
            return None
        names = format_list([repr(task.classes[index]) for index in retired])
        examples = "1 example" if count == 1 else f"{count:,} examples"
        if not task.kind.single_label:
            return f"Retiring {names} takes that label from {examples}. Their texts and other labels stay."
        texts = format_list([repr(shorten(" / ".join(text))) for text in self.removed_texts(task)], 3)
        if keeps_texts:
            return f"Retiring {names} turns {examples} into off-topic texts, which no class fits ({texts})."
        return f"Retiring {names} removes {examples} ({texts}). Only the reader could keep them, as off-topic texts."

    def _check_enough_classes(self, task: Task) -> None:
        left = list(map(repr, self.groups(task.classes)))
        if not left:
            raise ValueError("That would leave no class.")
        if len(left) == 1 and not task.kind.has_spans:
            raise ValueError(f"That would leave only the class {left[0]}, and at least two classes are needed.")

    def _of_spans(self, spans: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [span | {"label": self(span["label"])} for span in spans if self(span["label"]) is not None]

    def _label_names(self, spec: TaskSpec, fixed_wordings: Collection[str]) -> dict[Any, str]:
        """Return the new `label_names`. A wording that the user chose stays, and any other follows the new name."""
        names = spec.label_names or {}
        # A name that is no class, such as that of a class whose examples are gone, keeps its wording for later.
        new_names = {label: wording for label, wording in names.items() if label not in self.new_names}
        for new, old in self.groups(spec.classes or ()).items():
            wordings = [names.get(label, default_wording(label)) for label in old]
            chosen = [names[label] for label in old if names.get(label) not in (None, default_wording(label))]
            if chosen == wordings or (len(old) == 1 and wordings[0] in fixed_wordings):
                new_names[new] = " or ".join(wordings)
            elif any(label in names for label in old):  # in a multi-label task, this may be all that makes it a class
                new_names.setdefault(new, default_wording(new))
        return new_names

    def _order(self, order: Sequence[Any]) -> list[Any]:
        """Return the new order. A class that others join keeps its place, and a new one has its first part's."""
        places = {}
        for new, old in self.groups(order).items():
            places[new] = order.index(new if new in old else old[0])
        return sorted(places, key=places.__getitem__)


def _check_new_name(old: Any, new: Any) -> None:
    if new is None:
        return
    if type_name(new) is None or is_missing(new) or not str(new).strip():
        raise WrongTypeError(
            f"The new name of {shorten(old)!r} must be one label, or None to retire the class, not {new!r:.60}. "
            "To split a class, give its examples their new labels with add_examples."
        )
    check_length(new, f"The new name of {shorten(old)!r}")
