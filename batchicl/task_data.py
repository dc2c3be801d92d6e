"""Labelled tasks for evaluation and training: a pool to draw examples from, and test rows."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchicl.inputs import Label
from batchicl.protocol import Kind
from batchicl.tables import read_table


@dataclass(frozen=True)
class Rows:
    texts: list[dict[str, str]]
    labels: list[Label]

    def __len__(self) -> int:
        return len(self.texts)

    def take(self, indices: Any) -> "Rows":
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
    def from_folder(cls, folder: Path) -> "TaskData":
        """A folder with task.json, train.jsonl and test.jsonl."""
        if not (folder / "task.json").is_file():
            raise ValueError(f"{folder} is not a task folder: it has no task.json.")
        about = json.loads((folder / "task.json").read_bytes())
        fields = about.get("fields", ["text"])
        splits = []
        for path in (folder / "train.jsonl", folder / "test.jsonl"):
            table = read_table(path)
            if missing := [name for name in (*fields, "label") if name not in table.columns]:
                raise ValueError(f"{path} lacks {missing}; it has {list(table.columns)}.")
            splits.append(Rows(table[fields].to_dict("records"), list(table["label"])))
        kind = about.get("kind", "classification")
        return cls(about.get("name", folder.name), kind, about.get("instruction"), about.get("template"), *splits)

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
