"""Labelled tasks for evaluation and training: a pool to draw examples from, and test rows."""

import json
import os
import random
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from batchicl.data.columns import likely_header
from batchicl.data.examples import ColumnChoice, read_rows
from batchicl.data.labelled import are_objects, as_known, consistent_labels
from batchicl.data.reading import check_dataset_name, read_labelled, split_source
from batchicl.data.records import parse_json
from batchicl.data.rows import JsonText, Rows
from batchicl.data.table import Table, failing_as
from batchicl.task.kinds import KINDS, TaskKind, kind_named
from batchicl.task.saved_wording import apply_saved_wording
from batchicl.task.spec import Kind, TaskSpec
from batchicl.task.spelling import shorten
from batchicl.task.task import Task
from batchicl.task.template import Template
from batchicl.utils.extras import missing

# Of a Hub data set, a seeded sample of this many rows of each split is read.
MAX_HUB_ROWS = 20_000
# Of each class, where a task has no test rows of its own.
TEST_SHARE = 1 / 3


@dataclass(frozen=True)
class TaskSource:
    """Where a task comes from. For a task folder, task.json supplies whatever is not set here."""

    path: str
    """A task folder, a labelled file, or anything that `datasets.load_dataset` takes, such as a Hub name."""
    subset: str | None = None
    fields: list[str] | None = None
    """The text columns, where they are not obvious."""
    label: str | list[str] | None = None
    """The label column, likewise; or a column of 0s and 1s for each of several labels."""
    kind: Kind | None = None
    instruction: str | None = None
    template: str | None = None
    label_separator: str | None = None
    """What stands between a row's several labels."""
    label_order: list[Any] | None = None
    """Of ratings or severities, lowest first."""

    @property
    def has_classes(self) -> bool:
        return self.kind is None or kind_named(self.kind).has_classes

    @classmethod
    def parse(cls, text: str) -> "TaskSource":
        path, _, subset = text.rpartition(":")
        return cls(path, subset) if path and not Path(text).exists() else cls(text)


@dataclass(frozen=True)
class TaskData:
    name: str
    kind: TaskKind
    instruction: str | None
    template: str | None
    train: Rows
    test: Rows
    """A row that no class fits has the label None. With several labels, each row has a sorted tuple."""
    descriptions: tuple[tuple[Any, str], ...] = ()
    saved: TaskSpec | None = None
    """A saved model's wording, which supplies the rest."""
    label_order: tuple[Any, ...] = ()

    @classmethod
    def load(cls, source: "str | os.PathLike[str] | TaskSource") -> "TaskData":
        """From a folder with task.json, train.jsonl and test.jsonl, or a data set, written `name` or `name:subset`."""
        if not isinstance(source, TaskSource):
            source = TaskSource.parse(os.fspath(source))
        folder = Path(source.path)
        file = Path(split_source(source.path)[0])
        about = {}
        if (folder / "task.json").is_file():
            about = _about(folder / "task.json")
            keys = "fields", "kind", "instruction", "template", "label_order"
            stated: dict[str, Any] = {key: about.get(key) for key in keys}
            source = TaskSource(**stated | {key: value for key, value in asdict(source).items() if value is not None})
            name = about.get("name") or folder.resolve().name
            parts = [
                _file_rows(folder / "train.jsonl", source),
                _file_rows(folder / "test.jsonl", source, source.has_classes),
            ]
        elif file.is_file():
            name = file.stem
            parts = [_file_rows(source.path, source)]
        else:
            name = ":".join(filter(None, [folder.name, source.subset]))
            parts = _dataset_rows(source)
        several = any(isinstance(label, set) for part in parts for label in part.labels)
        if several and source.kind not in (None, "multi_label"):
            raise ValueError(f"The labels of {name} are lists, but it is a {source.kind} task.")
        has_spans = not source.kind and any(isinstance(label, JsonText) for part in parts for label in part.labels)
        kind = kind_named(source.kind or ("spans" if has_spans else "multi_label" if several else "classification"))
        parts = _consistent(parts, name, kind)
        train, test = parts if len(parts) == 2 else parts[0].split(kind, TEST_SHARE)
        described = about.get("label_descriptions") or {}
        descriptions = tuple(zip(as_known([*described], train.classes()), described.values(), strict=True))
        order = tuple(as_known(source.label_order or [], train.classes()))
        return cls(name, kind, source.instruction, source.template, train, test, descriptions, label_order=order)

    def in_scope(self) -> "TaskData":
        return replace(self, test=self.test.in_scope())

    @property
    def fit_options(self) -> dict[str, Any]:
        """Keywords for `AutoBatchICL.fit`."""
        options = {"kind": self.kind.name, "instruction": self.instruction, "template": self.template}
        return options | ({"label_order": self.label_order} if self.label_order else {})

    @property
    def spec(self) -> TaskSpec:
        return TaskSpec(**self.fit_options)

    def task(self, rows: Rows) -> Task:
        return Task.parse(rows.texts, rows.given_labels, self.spec, self.saved)

    def checked(self) -> "TaskData":
        try:
            self.task(self.train).read_texts(self.test.texts)
            drawn = self.task(self.pool() if self.kind.multilabel or self.kind.has_spans else self.draw(1, 0))
        except ValueError as error:
            raise ValueError(f"In the task {self.name}: {error}") from error
        if not self.test:
            raise ValueError(f"The task {self.name} has no test rows. One file needs at least two rows a class.")
        if self.kind.has_classes and (unseen := sorted(set(self.test.classes()) - set(drawn.classes))):
            shown = list(map(shorten, unseen[:8]))
            warnings.warn(f"In {self.name}, no example has the test labels {shown}.", stacklevel=2)
        return self

    def for_saved(self, record: TaskSpec | None) -> "TaskData":
        """With the wording that a saved model would use on it. A lone text column fills a lone field of any name."""
        options = apply_saved_wording(self.spec, record, self.train.labels)
        if record is None or options.template is None:
            return self
        task = replace(self, template=options.template, instruction=options.instruction, saved=record)
        fields = Template(options.template).fields
        if len(fields) == len(self.train.texts[0]) == 1:
            train, test = (
                Rows([dict(zip(fields, text.values(), strict=True)) for text in rows.texts], rows.labels)
                for rows in (self.train, self.test)
            )
            task = replace(task, train=train, test=test)
        return task.checked()

    def smallest_class(self) -> tuple[Any, int]:
        """Of the pool, with its size. Other kinds of task have one, which is None."""
        groups = _by_class(pool := self.pool(), range(len(pool)), self.kind)
        return min(((label, len(rows)) for label, rows in groups.items()), key=lambda pair: pair[1])

    def pool(self) -> Rows:
        """The training rows whose text is not a test row's."""
        tested = {tuple(text.values()) for text in self.test.texts}
        return self.train.take(i for i, text in enumerate(self.train.texts) if tuple(text.values()) not in tested)

    def grouped(self, rows: Rows, chance: random.Random) -> dict[Any, Rows]:
        """Rows with distinct texts, shuffled, by class. Other kinds of task have one group."""
        distinct = list({tuple(text.values()): index for index, text in enumerate(rows.texts)}.values())
        chance.shuffle(distinct)
        return {label: rows.take(members) for label, members in _by_class(rows, distinct, self.kind).items()}

    def draw(self, shots: int, seed: int) -> Rows:
        """`shots` examples of each class, or else in all, in random order. None has a test row's text."""
        pool = self.pool()
        shuffler = random.Random(f"{self.name} {seed}")
        order = list(range(len(pool)))
        shuffler.shuffle(order)
        chosen = [index for members in _by_class(pool, order, self.kind).values() for index in members[:shots]]
        shuffler.shuffle(chosen)
        return pool.take(chosen)


def _about(path: Path) -> dict[str, Any]:
    """The contents of a task.json."""
    about = parse_json(path.read_bytes(), path)
    if not isinstance(about, dict):
        raise ValueError(f'{path} must hold one object, such as {{"instruction": "..."}}.')
    for key in ("name", "instruction", "template"):
        if not isinstance(about.get(key), str | None):
            raise ValueError(f'In {path}, "{key}" must be a string.')
    if about.get("kind") not in (None, *KINDS):
        raise ValueError(f'In {path}, "kind" must be {" or ".join(map(json.dumps, sorted(KINDS)))}.')
    if not isinstance(about.get("label_descriptions"), dict | None):
        raise ValueError(f'In {path}, "label_descriptions" must be an object from each label to a sentence.')
    if not isinstance(about.get("label_order"), list | None):
        raise ValueError(f'In {path}, "label_order" must be a list of the labels, lowest first.')
    fields = about.get("fields")
    if not isinstance(fields, list | None) or not all(isinstance(field, str) for field in fields or ()):
        raise ValueError(f'In {path}, "fields" must be a list of the names of columns, such as ["text"].')
    if about.get("template"):
        with failing_as(f'In {path}, "template" cannot be used.'):
            Template(about["template"])
    return about


def _consistent(parts: Sequence[Rows], name: str, kind: TaskKind) -> list[Rows]:
    """The labels of all parts are judged together, since a small part may have each of them once."""
    if kind.has_spans:
        return list(parts)
    given = Rows.join(parts).labels
    found = consistent_labels(list(map(kind.kept_form, given)), name, kind.has_classes)
    if not kind.has_classes and are_objects(found):
        if not (message := missing("json")):
            found = list(map(JsonText, found))
        else:
            warnings.warn(f"The answers of {name} are not held to JSON. {message}", stacklevel=2)
    labels = (tuple(sorted(label)) if isinstance(label, set) else label for label in found)
    return [Rows(part.texts, list(islice(labels, len(part)))) for part in parts]


def _by_class(rows: Rows, order: Iterable[int], kind: TaskKind) -> dict[Any, list[int]]:
    members: dict[Any, list[int]] = {}
    for index in order:
        members.setdefault(kind.stratum(rows.labels[index]), []).append(index)
    return members


def _file_rows(path: str | Path, source: TaskSource, keep_blank: bool = False) -> Rows:
    table = read_labelled(path, likely_header(source.fields or _template_fields(source), source.label))
    return _rows(table, source, keep_blank)


def _rows(table: Table, source: TaskSource, keep_blank: bool = False) -> Rows:
    spec = TaskSpec(source.kind, template=source.template)
    choice = ColumnChoice(source.fields, source.label, source.label_separator)
    (texts, labels, _), found = read_rows(table, spec, choice, merge_spellings=False, keep_blank=keep_blank)
    labels = labels if found.labels else [JsonText(json.dumps(spans)) for spans in labels]
    return Rows([dict(zip(found.fields, text, strict=True)) for text in texts], labels)


def _template_fields(source: TaskSource) -> list[str]:
    return list(Template(source.template).fields) if source.template else []


def _dataset_rows(source: TaskSource) -> list[Rows]:
    check_dataset_name(source.path, source.subset)
    from batchicl.data.arrow import load_splits, read_dataset

    splits = load_splits(source.path, source.subset)
    if "train" not in splits:
        raise ValueError(f"{source.path} has no train split; it has {list(splits)}.")

    def labelled(split: Any) -> Rows:
        shuffled = split.shuffle(seed=0, keep_in_memory=True)  # splits are often sorted by label
        sample = shuffled.select(range(min(len(split), MAX_HUB_ROWS)), keep_in_memory=True)
        return _rows(read_dataset(f"the shuffled {source.path}", sample), source)

    train = labelled(splits["train"])
    for name in ("test", "validation"):
        has_labels = name in splits and splits[name].column_names == splits["train"].column_names
        if has_labels and (test := labelled(splits[name])):
            return [train, test]
    return [train]
