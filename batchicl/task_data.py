"""Labelled tasks for evaluation and training: a pool to draw examples from, and test rows."""

import json
import os
import random
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchicl.protocol import Kind
from batchicl.tables import read_table

# Of a Hub data set, a seeded sample of this many rows of each split is read.
MAX_HUB_ROWS = 20_000


@dataclass(frozen=True)
class TaskSource:
    """Where a task comes from. For a task folder, task.json supplies whatever is not set here."""

    path: str
    """A task folder, or anything that `datasets.load_dataset` takes, such as a Hub name."""
    subset: str | None = None
    fields: list[str] | None = None
    """The text columns. By default, a data set's columns of strings."""
    label: str = "label"
    kind: Kind | None = None
    instruction: str | None = None
    template: str | None = None

    @classmethod
    def parse(cls, text: str) -> "TaskSource":
        path, _, subset = text.rpartition(":")
        return cls(path, subset) if path and not Path(text).exists() else cls(text)


@dataclass(frozen=True)
class Rows:
    texts: list[dict[str, str]]
    labels: list[Any]

    def __len__(self) -> int:
        return len(self.texts)

    def take(self, indices: Iterable[int]) -> "Rows":
        indices = list(indices)
        return Rows([self.texts[index] for index in indices], [self.labels[index] for index in indices])

    def first(self, count: int) -> "Rows":
        return Rows(self.texts[:count], self.labels[:count])


@dataclass(frozen=True)
class TaskData:
    name: str
    kind: Kind
    instruction: str | None
    template: str | None
    train: Rows
    test: Rows

    @classmethod
    def load(cls, source: "str | os.PathLike[str] | TaskSource") -> "TaskData":
        """From a folder with task.json, train.jsonl and test.jsonl, or a data set, written `name` or `name:subset`."""
        if not isinstance(source, TaskSource):
            source = TaskSource.parse(os.fspath(source))
        folder = Path(source.path)
        if (folder / "task.json").is_file():
            about = json.loads((folder / "task.json").read_bytes())
            fields = source.fields or about.get("fields", ["text"])
            train, test = (_file_rows(folder / f"{split}.jsonl", fields, source.label) for split in ("train", "test"))
        else:
            about = {"name": ":".join(filter(None, [folder.name, source.subset]))}
            train, test = _dataset_rows(source)
        return cls(
            about.get("name", folder.resolve().name),
            source.kind or about.get("kind", "classification"),
            about.get("instruction") if source.instruction is None else source.instruction,
            source.template or about.get("template"),
            train,
            test,
        )

    @property
    def fit_options(self) -> dict[str, Any]:
        return {"kind": self.kind, "instruction": self.instruction, "template": self.template}

    def draw(self, shots: int, seed: int) -> Rows:
        """`shots` examples of each class (for generation, in all), in random order. None has a test row's text."""
        tested = {tuple(text.values()) for text in self.test.texts}
        pool = [index for index, text in enumerate(self.train.texts) if tuple(text.values()) not in tested]
        shuffler = random.Random(f"{self.name} {seed}")
        shuffler.shuffle(pool)
        by_class: dict[Any, list[int]] = {}
        for index in pool:
            by_class.setdefault(self.train.labels[index] if self.kind == "classification" else None, []).append(index)
        chosen = [index for members in by_class.values() for index in members[:shots]]
        shuffler.shuffle(chosen)
        return self.train.take(chosen)


def _file_rows(path: Path, fields: list[str], label: str) -> Rows:
    table = read_table(path)
    if missing := [name for name in (*fields, label) if name not in table.columns]:
        raise ValueError(f"{path} lacks {missing}; it has {list(table.columns)}.")
    return Rows(table[fields].to_dict("records"), list(table[label]))


def _dataset_rows(source: TaskSource) -> tuple[Rows, Rows]:
    if not Path(source.path).exists() and (source.path.startswith((".", "/")) or source.path.count("/") > 1):
        raise ValueError(f"There is no folder {source.path}.")
    import datasets

    splits = datasets.load_dataset(source.path, source.subset)
    if "train" not in splits:
        raise ValueError(f"{source.path} has no train split; it has {list(splits)}.")
    features = splits["train"].features
    strings = [name for name, feature in features.items() if getattr(feature, "dtype", "").endswith("string")]
    fields = source.fields or [name for name in strings if name != source.label]
    if not fields or any(name not in features for name in (*fields, source.label)):
        raise ValueError(f"Name the text fields and the label of {source.path}: its columns are {list(features)}.")
    names = getattr(features[source.label], "names", None)

    def labelled(split: Any) -> Rows:
        sample = split.shuffle(seed=0, keep_in_memory=True)[:MAX_HUB_ROWS]  # splits are often sorted by label
        # A ClassLabel of -1 is a withheld label.
        kept = [i for i, label in enumerate(sample[source.label]) if label is not None and not (names and label < 0)]
        labels = [names[sample[source.label][i]] if names else sample[source.label][i] for i in kept]
        return Rows([{name: sample[name][i] or "" for name in fields} for i in kept], labels)

    train = labelled(splits["train"])
    for name in ("test", "validation"):
        if name in splits and (test := labelled(splits[name])):
            return train, test
    held_out = len(train) // 4
    return train.take(range(held_out, len(train))), train.first(held_out)
