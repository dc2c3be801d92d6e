"""Features of a frozen LM for a sample of a task's rows, cached on disk. Episodes are drawn from these banks."""

import hashlib
import json
import random
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from batchicl.aggregators.base import Aggregator
from batchicl.aggregators.reader.features import Encoder, Features
from batchicl.auto import AutoBatchICL
from batchicl.protocol import LM, Context, Examples, Query
from batchicl.task_data import Rows, TaskData

# Raise it when `Encoder` changes, so that stale caches are not read.
FEATURES_VERSION = 1


@dataclass(frozen=True)
class BankRecipe:
    """One pass over every task."""

    model: str = ""
    """By default, the base model."""
    context: Context = "parallel"
    shots: int = 4
    """Examples of each class in the context."""
    rows: int = 64
    """Further rows, or three for each class if that is more."""
    max_classes: int = 24
    seed: int = 0


@dataclass(frozen=True)
class Bank:
    features: Features
    targets: Tensor  # [rows]
    shown: Tensor  # [rows] whether the row is one of the context's examples, read leave-one-out
    wordings: Tensor  # [classes, poolings, bands + 1, hidden]


class _KeepsContext(Aggregator):
    """Only fitted, to get at the LM and the examples as the reader would."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context = context

    def fit(self, lm: LM, examples: Examples) -> tuple[LM, Examples, Encoder]:
        context = "zero_shot" if lm.why_not(self.context) else self.context
        return lm, examples, Encoder.choose(lm, examples, context, max_tokens=2048)

    def forward(self, *unused: object) -> Tensor:
        raise NotImplementedError


def cached_bank(task: TaskData, recipe: BankRecipe, folder: Path, load_model: Callable[[str], AutoBatchICL]) -> Bank:
    examples, others = _sample(task, recipe)
    identity = [FEATURES_VERSION, asdict(recipe), task.fit_options, asdict(examples), asdict(others)]
    path = folder / f"{hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:24]}.safetensors"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        save_file(_extract(load_model(recipe.model), task, recipe, examples, others), path.with_suffix(".partial"))
        path.with_suffix(".partial").replace(path)
    saved = load_file(path)
    return Bank(Features(saved["states"], saved["label_scores"]), saved["targets"], saved["shown"], saved["wordings"])


def _sample(task: TaskData, recipe: BankRecipe) -> tuple[Rows, Rows]:
    """The context's examples, and other rows with other texts."""
    classes = sorted(set(task.train.labels))
    classes = random.Random(f"{task.name} {recipe.seed}").sample(classes, min(len(classes), recipe.max_classes))
    drawn = task.draw(recipe.shots + max(3, recipe.rows // len(classes)), recipe.seed)
    distinct = list({tuple(text.values()): index for index, text in enumerate(drawn.texts)}.values())
    members = [[index for index in distinct if drawn.labels[index] == label] for label in classes]
    if sum(len(indices) > recipe.shots for indices in members) < 2:
        raise ValueError(
            f"{task.name} has too few rows: training and validation each need two classes with over {recipe.shots}. "
            f"In one file, that is {3 * recipe.shots + 3} rows a class."
        )
    return (
        drawn.take(index for indices in members for index in indices[: recipe.shots]),
        drawn.take(index for indices in members for index in indices[recipe.shots :]),
    )


@torch.no_grad()
def _extract(loaded: AutoBatchICL, task: TaskData, recipe: BankRecipe, shown: Rows, others: Rows) -> dict[str, Tensor]:
    model = loaded.with_aggregator(_KeepsContext(recipe.context))
    lm, examples, encoder = model.fit(shown.texts, shown.labels, **task.fit_options).state_
    fit = model._fitted()
    queries = [Query(text) for text in fit.queries(others.texts)]
    new = encoder.of_queries(lm, [*queries, *examples.class_queries])
    features = Features.join([encoder.of_examples(lm, examples, list(range(len(examples)))), new[: len(queries)]])
    targets = examples.targets.tolist() + [fit.task.classes.index(label) for label in others.labels]
    return {
        "states": features.states.half().cpu(),  # unit vectors, so half precision is plenty
        "label_scores": features.label_scores.cpu(),
        "targets": torch.tensor(targets),
        "shown": torch.arange(len(targets)) < len(examples),
        "wordings": new.states[len(queries) :].half().cpu(),
    }
