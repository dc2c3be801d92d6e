"""Features of a frozen LM for a sample of a task's rows, cached on disk. Episodes are drawn from these banks."""

import inspect
import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from batchicl.aggregators.base import Aggregator
from batchicl.aggregators.reader.features import Features, Featuriser
from batchicl.auto import AutoBatchICL, predictor_of
from batchicl.data.tasks import Rows, TaskData
from batchicl.format.folder import tensor_bytes
from batchicl.protocol import LM, Context, Examples, Query
from batchicl.task.template import Fields
from batchicl.utils.files import write_whole
from batchicl.utils.fingerprint import digest_of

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
class Bank:
    features: Features
    targets: Tensor  # [rows]
    shown: Tensor  # [rows] whether the row is one of the context's examples, read leave-one-out
    wordings: Features


class _KeepsContext(Aggregator):
    """Only fitted, to choose the context as the reader would."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context = context

    @property
    def reads_whole_texts(self) -> bool:
        return True

    def fit(self, lm: LM, examples: Examples) -> Featuriser:
        context = "zero_shot" if lm.why_not(self.context) else self.context
        return Featuriser.choose(lm, examples, context, max_tokens=2048)

    def forward(self, *unused: object) -> Tensor:
        raise NotImplementedError


def cached_bank(
    task: TaskData, recipe: BankRecipe, folder: Path, lm_identity: Any, load_model: Callable[[], AutoBatchICL]
) -> Bank:
    examples, others = _sample(task, recipe)
    features = Path(inspect.getfile(Features)).read_text(encoding="utf-8")
    key = digest_of(features, lm_identity, asdict(recipe), task.fit_options, asdict(examples), asdict(others))
    path = folder / f"{key}.safetensors"
    read = task.task(examples)
    texts = [*(read.texts[index] for index in read.canonical_order()), *read.read_texts(others.texts)]
    texts += [(wording,) * len(read.template.fields) for wording in read.wordings]
    with suppress(FileNotFoundError, SafetensorError, KeyError):  # a damaged one is made again
        return _bank(texts, load_file(path))
    tensors = _extract(load_model(), task, recipe, examples, others)
    write_whole(path, tensor_bytes(tensors))
    return _bank(texts, tensors)


def _bank(texts: list[Fields], saved: dict[str, Tensor]) -> Bank:
    """The rows' features are followed by the wordings'."""
    features, rows = Features(texts, *(saved[name] for name in _TENSORS)), len(saved["targets"])
    return Bank(features[:rows], saved["targets"], saved["shown"], features[rows:])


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
    fit = predictor_of(
        loaded.with_aggregator(_KeepsContext(recipe.context)).fit(shown.texts, shown.labels, **task.fit_options)
    )
    lm, examples, featuriser = fit.lm, fit.examples, fit.state
    queries = [Query(text) for text in fit.task.read_texts(others.texts)]
    new = featuriser.of_queries(lm, [*queries, *examples.class_queries])
    features = Features.join([featuriser.of_examples(lm, examples, list(range(len(examples)))), new])
    targets = examples.targets.tolist() + [fit.task.classes.index(label) for label in others.labels]
    tensors = {name: tensor.half().cpu() for name, tensor in zip(_TENSORS, features.tensors, strict=True)}
    # All else is of unit length, so half precision is plenty.
    exact = {"label_scores": features.label_scores.cpu(), "targets": torch.tensor(targets)}
    return tensors | exact | {"shown": torch.arange(len(targets)) < len(examples)}
