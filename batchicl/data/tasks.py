"""Labelled tasks for evaluation and training: a pool to draw examples from, and test rows."""

import json
import os
import random
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from batchicl.data.columns import likely_header
from batchicl.data.examples import ColumnChoice, read_rows
from batchicl.data.in_memory import as_table, is_splits, is_table
from batchicl.data.json_answers import are_objects
from batchicl.data.labelled import as_known, consistent_labels
from batchicl.data.reading import check_dataset_name, read_labelled, split_source
from batchicl.data.records import parse_json
from batchicl.data.rows import JsonText, Rows
from batchicl.data.table import Table, failing_as
from batchicl.task.inputs import WrongTypeError
from batchicl.task.kinds import KINDS, TaskKind, kind_named
from batchicl.task.saved_wording import apply_saved_wording
from batchicl.task.spec import Kind, TaskSpec
from batchicl.task.spelling import shorten
from batchicl.task.task import Task
from batchicl.task.template import Template
from batchicl.utils.extras import missing

# Of each split of a Hub data set, a seeded sample of this many rows is read. It bounds the time and the memory that
# loading takes, and is a rough choice, not tuned.
MAX_HUB_ROWS = 20_000
# A task with no test rows of its own holds out this share of each class. It is a rough choice, not tuned.
TEST_SHARE = 1 / 3
# A warning lists this many labels, so that it stays short. It is a rough choice, not tuned.
_LISTED_LABELS = 8
# These keys of a task.json fill in a `TaskSource`.
_SOURCE_KEYS = ("fields", "kind", "instruction", "template", "label_order")


@dataclass(frozen=True)
class TaskSource:
    """A description of where a task comes from. For a task folder, task.json supplies whatever is not set here."""

    path: str
    """The path is a task folder, a labelled file, or what `datasets.load_dataset` takes, such as a Hub name."""
    subset: str | None = None
    fields: list[str] | None = None
    """These name the text columns, where they are not obvious."""
    label: str | list[str] | None = None
    """This names the label column where it is not obvious, or a column of 0s and 1s for each of several labels."""
    kind: Kind | None = None
    instruction: str | None = None
    template: str | None = None
    label_separator: str | None = None
    """The separator stands between a row's several labels."""
    label_order: list[Any] | None = None
    """Labels that have an order, such as ratings or severities, are listed here from the lowest to the highest."""

    @property
    def has_classes(self) -> bool:
        """Whether the task's labels are classes, as is assumed where no kind is stated."""
        return self.kind is None or kind_named(self.kind).has_classes

    @classmethod
    def parse(cls, text: str) -> "TaskSource":
        """Return the source that is written as a path, as `name` or as `name:subset`."""
        path, _, subset = text.rpartition(":")
        if path and not Path(text).exists():
            return cls(path, subset)
        return cls(text)


@dataclass(frozen=True)
class TaskData:
    """A task's wording, with its training rows and its test rows."""

    name: str
    kind: TaskKind
    instruction: str | None
    template: str | None
    train: Rows
    test: Rows
    """A test row that no class fits has the label None. With several labels, each row has a sorted tuple."""
    descriptions: tuple[tuple[Any, str], ...] = ()
    saved: TaskSpec | None = None
    """A saved model's wording supplies whatever the task leaves open."""
    label_order: tuple[Any, ...] = ()

    @classmethod
    def load(cls, source: "str | os.PathLike[str] | TaskSource") -> "TaskData":
        """Load a folder with task.json, train.jsonl and test.jsonl, a labelled file, or a data set `name[:subset]`."""
        if not isinstance(source, TaskSource):
            source = TaskSource.parse(os.fspath(source))
        folder = Path(source.path)
        file = Path(split_source(source.path)[0])
        about = {}
        if (folder / "task.json").is_file():
            about = _read_task_json(folder / "task.json")
            source = _filled_in(source, about)
            name = about.get("name") or folder.resolve().name
            parts = [
                _file_rows(folder / "train.jsonl", source),
                _file_rows(folder / "test.jsonl", source, keep_blank=source.has_classes),
            ]
        elif file.is_file():
            name = file.stem
            parts = [_file_rows(source.path, source)]
        else:
            name = ":".join(filter(None, [folder.name, source.subset]))
            parts = _dataset_rows(source)
        return cls._of_parts(name, parts, source, about.get("label_descriptions") or {})

    @classmethod
    def of_table(cls, data: Any, source: TaskSource) -> "TaskData":
        """Read a `DataFrame`, a `Dataset` or a `DatasetDict` as `source` says. Its path only names the task."""

        def rows_of(table: Any) -> Rows:
            return _table_rows(as_table(source.path, table), source)

        splits = data if is_splits(data) else {"train": data}
        return cls._of_parts(source.path, _rows_of_splits(source.path, splits, rows_of), source, {})

    @classmethod
    def _of_parts(cls, name: str, parts: list[Rows], source: TaskSource, described: dict[str, str]) -> "TaskData":
        """Build a task from its training and its test rows, or from one part, of which it holds some out."""
        kind = _find_kind(parts, source.kind, name)
        parts = _with_consistent_labels(parts, name, kind)
        train, test = parts if len(parts) == 2 else parts[0].split(kind, TEST_SHARE)
        classes = train.classes()
        descriptions = tuple(zip(as_known(list(described), classes), described.values(), strict=True))
        order = tuple(as_known(source.label_order or [], classes))
        return cls(name, kind, source.instruction, source.template, train, test, descriptions, label_order=order)

    def in_scope(self) -> "TaskData":
        """Return the task without the test rows that no class fits."""
        return replace(self, test=self.test.in_scope())

    @property
    def fit_options(self) -> dict[str, Any]:
        """The keywords that give `AutoBatchICL.fit` this task's kind and wording."""
        options = {"kind": self.kind.name, "instruction": self.instruction, "template": self.template}
        return options | ({"label_order": self.label_order} if self.label_order else {})

    @property
    def spec(self) -> TaskSpec:
        """The task's kind and wording, as a `TaskSpec`."""
        return TaskSpec(**self.fit_options)

    def task(self, rows: Rows) -> Task:
        """Return the `Task` that has these rows as its examples."""
        return Task.parse(rows.texts, rows.given_labels, self.spec, self.saved)

    def checked(self) -> "TaskData":
        """Check that the task can be fitted and tested, and return it. Warn of test labels that no example has."""
        try:
            self.task(self.train).read_texts(self.test.texts)
            examples = self.pool() if self.kind.multilabel or self.kind.has_spans else self.draw(1, 0)
            drawn = self.task(examples)
        except ValueError as error:
            raise ValueError(f"In the task {self.name}: {error}") from error
        if not self.test:
            raise ValueError(f"The task {self.name} has no test rows. One file needs at least two rows a class.")
        if self.kind.has_classes:
            unseen = sorted(set(self.test.classes()) - set(drawn.classes))
            if unseen:
                shown = list(map(shorten, unseen[:_LISTED_LABELS]))
                warnings.warn(f"In {self.name}, no example has the test labels {shown}.", stacklevel=2)
        return self

    def for_saved(self, record: TaskSpec | None) -> "TaskData":
        """Return the task in the wording that a saved model would use. A lone text fills a lone field of any name."""
        options = apply_saved_wording(self.spec, record, self.train.labels)
        if record is None or options.template is None:
            return self
        task = replace(self, template=options.template, instruction=options.instruction, saved=record)
        fields = Template(options.template).fields
        if len(fields) == len(self.train.texts[0]) == 1:
            task = replace(task, train=self.train.with_fields(fields), test=self.test.with_fields(fields))
        return task.checked()

    def smallest_class(self) -> tuple[Any, int]:
        """Return the pool's smallest class and its size. Other kinds of task than classification have one, None."""
        pool = self.pool()
        groups = _by_class(pool, range(len(pool)), self.kind)
        label = min(groups, key=lambda label: len(groups[label]))
        return label, len(groups[label])

    def pool(self) -> Rows:
        """Return the training rows whose text is not a test row's."""
        tested = set(self.test.field_values())
        return self.train.take(index for index, text in enumerate(self.train.field_values()) if text not in tested)

    def grouped(self, rows: Rows, chance: random.Random) -> dict[Any, Rows]:
        """Group the rows by class, shuffled and with each text once. Other kinds of task have one group."""
        last_index_of = {text: index for index, text in enumerate(rows.field_values())}
        distinct = list(last_index_of.values())
        chance.shuffle(distinct)
        return {label: rows.take(members) for label, members in _by_class(rows, distinct, self.kind).items()}

    def draw(self, shots: int, seed: int) -> Rows:
        """Draw `shots` examples of each class from the pool, in random order. Other kinds get `shots` in all."""
        pool = self.pool()
        shuffler = random.Random(f"{self.name} {seed}")
        order = list(range(len(pool)))
        shuffler.shuffle(order)
        chosen = [index for members in _by_class(pool, order, self.kind).values() for index in members[:shots]]
        shuffler.shuffle(chosen)
        return pool.take(chosen)


def load_tasks(given: Any, title: str = "the data", **settings: Any) -> list[TaskData]:
    """Load one task, or a list or a dict of tasks.

    Args:
        given: Each task is what `TaskData.load` or `TaskData.of_table` takes. The keys of a dict name the tasks.
        title: What messages call a table in memory that has no name.
        **settings: Fields of `TaskSource`, for each task that does not state its own.
    """
    if isinstance(given, Mapping) and not is_splits(given):
        return [replace(_load_task(task, str(name), settings), name=str(name)) for name, task in given.items()]
    if isinstance(given, list | tuple):
        return [_load_task(task, f"task {number} of {title}", settings) for number, task in enumerate(given, 1)]
    return [_load_task(given, title, settings)]


def _load_task(given: Any, title: str, settings: dict[str, Any]) -> TaskData:
    if is_table(given) or is_splits(given):
        return TaskData.of_table(given, TaskSource(title, **settings))
    if isinstance(given, str | os.PathLike):
        given = TaskSource.parse(os.fspath(given))
    if not isinstance(given, TaskSource):
        raise WrongTypeError(
            f"A task is a path, a DataFrame, a Dataset or a DatasetDict, not a {type(given).__name__}. A list or a "
            "dict stands for several tasks, so put the rows or the columns of one task in a pandas.DataFrame."
        )
    stated = {key: value for key, value in asdict(given).items() if value is not None}
    return TaskData.load(TaskSource(**settings | stated))


def _read_task_json(path: Path) -> dict[str, Any]:
    """Return the contents of a task.json, after checking the type of each value."""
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


def _filled_in(source: TaskSource, about: dict[str, Any]) -> TaskSource:
    """Return the source with whatever it leaves open taken from the contents of a task.json."""
    stated: dict[str, Any] = {key: about.get(key) for key in _SOURCE_KEYS}
    given = {key: value for key, value in asdict(source).items() if value is not None}
    return TaskSource(**stated | given)


def _find_kind(parts: Sequence[Rows], stated: Kind | None, name: str) -> TaskKind:
    """Return the kind of task that is stated, or else the kind that the labels show."""
    labels = [label for part in parts for label in part.labels]
    has_several = any(isinstance(label, set) for label in labels)
    if has_several and stated not in (None, "multi_label"):
        raise ValueError(f"The labels of {name} are lists, but it is a {stated} task.")
    if stated:
        return kind_named(stated)
    if any(isinstance(label, JsonText) for label in labels):
        return kind_named("spans")
    return kind_named("multi_label" if has_several else "classification")


def _with_consistent_labels(parts: Sequence[Rows], name: str, kind: TaskKind) -> list[Rows]:
    """Give the labels one type and spelling. All parts are judged together, since a small one may have each once."""
    if kind.has_spans:
        return list(parts)
    given = [kind.kept_form(label) for part in parts for label in part.labels]
    labels = consistent_labels(given, name, kind.has_classes)
    if not kind.has_classes and are_objects(labels):
        if how_to_install := missing("json"):
            warnings.warn(f"The answers of {name} are not held to JSON. {how_to_install}", stacklevel=2)
        else:
            labels = list(map(JsonText, labels))
    remaining = (tuple(sorted(label)) if isinstance(label, set) else label for label in labels)
    return [part.with_labels(list(islice(remaining, len(part)))) for part in parts]


def _by_class(rows: Rows, order: Iterable[int], kind: TaskKind) -> dict[Any, list[int]]:
    """Return the indices of each class's rows, in this order."""
    members: dict[Any, list[int]] = {}
    for index in order:
        members.setdefault(kind.stratum(rows.labels[index]), []).append(index)
    return members


def _file_rows(path: str | Path, source: TaskSource, keep_blank: bool = False) -> Rows:
    fields = source.fields or []
    if not fields and source.template:
        fields = list(Template(source.template).fields)
    table = read_labelled(path, likely_header(fields, source.label))
    return _table_rows(table, source, keep_blank)


def _table_rows(table: Table, source: TaskSource, keep_blank: bool = False) -> Rows:
    spec = TaskSpec(source.kind, template=source.template)
    choice = ColumnChoice(source.fields, source.label, source.label_separator)
    rows, found = read_rows(table, spec, choice, merge_spellings=False, keep_blank=keep_blank)
    if found.labels:
        return rows
    return rows.with_labels([JsonText(json.dumps(spans)) for spans in rows.labels])


def _dataset_rows(source: TaskSource) -> list[Rows]:
    """Return a sample of a data set's training rows, and of any test rows."""
    check_dataset_name(source.path, source.subset)
    from batchicl.data.arrow import load_splits, read_dataset

    def sample_of(split: Any) -> Rows:
        shuffled = split.shuffle(seed=0, keep_in_memory=True)  # splits are often sorted by label
        sample = shuffled.select(range(min(len(split), MAX_HUB_ROWS)), keep_in_memory=True)
        return _table_rows(read_dataset(f"the shuffled {source.path}", sample), source)

    return _rows_of_splits(source.path, load_splits(source.path, source.subset), sample_of)


def _rows_of_splits(task_name: str, splits: Mapping[str, Any], rows_of: Callable[[Any], Rows]) -> list[Rows]:
    """Return the rows of the train split, and those of the test or validation split if one has labels."""
    if "train" not in splits:
        raise ValueError(f"{task_name} has no train split; it has {list(splits)}.")
    train = rows_of(splits["train"])
    for name in ("test", "validation"):
        if name in splits and splits[name].column_names == splits["train"].column_names:
            test = rows_of(splits[name])
            if test:
                return [train, test]
    return [train]
