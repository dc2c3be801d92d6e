"""Features of a frozen LM for a sample of a task's rows, cached on disk. Episodes are drawn from these banks."""

import random
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from batchicl.aggregators.reader.features import Features, Featuriser
from batchicl.data.rows import Rows
from batchicl.data.tasks import TaskData
from batchicl.lm_model import LMModel
from batchicl.protocol import Context, Query
from batchicl.task.task import Task
from batchicl.task.template import Fields
from batchicl.utils.hashing import digest_of
from batchicl.utils.tensors import cached_tensors
from batchicl.wrappers.binding import BoundTask

_TENSORS = [field.name for field in fields(Features)[1:]]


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
    encoder: str | None = None
    """A sentence encoder. Half of the training episodes do without it."""
    pairs: float = 0.0
    """The share of the training tasks from which a task of pairs is derived too."""


@dataclass(frozen=True)
class FeatureSet:
    features: Features
    targets: Tensor  # [rows]
    shown: Tensor  # [rows] whether the row is one of the context's examples, read leave-one-out
    wordings: Features


def cached_bank(
    task: TaskData, recipe: BankRecipe, folder: Path, lm_identity: Any, load_model: Callable[[], LMModel]
) -> FeatureSet:
    examples, others = _sample(task, recipe)
    settings = asdict(replace(recipe, pairs=0.0))  # which adds other tasks, and changes nothing in this one
    key = digest_of(lm_identity, settings, task.fit_options, asdict(examples), asdict(others))
    path = folder / f"{key}.safetensors"
    read = task.task(examples)
    texts = [*(read.texts[index] for index in read.canonical_order()), *read.read_texts(others.texts)]
    texts += [(wording,) * len(read.template.fields) for wording in read.wordings]
    return _bank(texts, cached_tensors(path, lambda: _extract(load_model(), task, recipe, examples, others)))


def _bank(texts: list[Fields], saved: dict[str, Tensor]) -> FeatureSet:
    """The rows' features are followed by the wordings'."""
    features = Features(texts, *(saved[name] for name in _TENSORS))
    rows = len(saved["targets"])
    return FeatureSet(features[:rows], saved["targets"], saved["shown"], features[rows:])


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
def _extract(loaded: LMModel, task: TaskData, recipe: BankRecipe, shown: Rows, others: Rows) -> dict[str, Tensor]:
    bound = BoundTask(loaded.engine.with_plain_prompts, Task.parse(shown.texts, shown.labels, task.spec))
    lm, examples = bound.lm, bound.examples
    context = "zero_shot" if lm.why_not(recipe.context) else recipe.context
    featuriser = Featuriser.choose(lm, examples, context)
    queries = [Query(text) for text in bound.task.read_texts(others.texts)]
    new = featuriser.of_queries(lm, [*queries, *examples.class_queries])
    features = Features.join([featuriser.of_examples(lm, examples, list(range(len(examples)))), new])
    targets = examples.targets.tolist() + [bound.task.classes.index(label) for label in others.labels]
    tensors = {name: tensor.half().cpu() for name, tensor in zip(_TENSORS, features.tensors, strict=True)}
    # All else is of unit length, so half precision is plenty.
    exact = {"label_scores": features.label_scores.cpu(), "targets": torch.tensor(targets)}
    return tensors | exact | {"shown": torch.arange(len(targets)) < len(examples)}
