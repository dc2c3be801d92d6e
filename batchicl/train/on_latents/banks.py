"""Features of a frozen LM for a sample of a task's rows, cached on disk. Episodes are drawn from these banks."""

import inspect
import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from batchicl.aggregators.base import Aggregator
from batchicl.aggregators.reader.features import Features, Featuriser
from batchicl.auto import AutoBatchICL, fit_of
from batchicl.data.tasks import Rows, TaskData
from batchicl.files import write_whole
from batchicl.fingerprint import digest_of
from batchicl.format.folder import tensor_bytes
from batchicl.protocol import LM, Context, Examples, Query

# Raise it when prompts or latents change. A change in the file that defines the features is noticed by itself.
FEATURES_VERSION = 2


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
    """Only fitted, to choose the context as the reader would."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context = context

    def fit(self, lm: LM, examples: Examples) -> Featuriser:
        context = "zero_shot" if lm.why_not(self.context) else self.context
        return Featuriser.choose(lm, examples, context, max_tokens=2048)

    def forward(self, *unused: object) -> Tensor:
        raise NotImplementedError


def cached_bank(
    task: TaskData, recipe: BankRecipe, folder: Path, lm_identity: Any, load_model: Callable[[str], AutoBatchICL]
) -> Bank:
    examples, others = _sample(task, recipe)
    features = [FEATURES_VERSION, Path(inspect.getfile(Features)).read_text(encoding="utf-8")]
    key = digest_of(features, lm_identity, asdict(recipe), task.fit_options, asdict(examples), asdict(others))
    path = folder / f"{key}.safetensors"
    with suppress(FileNotFoundError, SafetensorError, KeyError):  # a damaged one is made again
        return _bank(load_file(path))
    tensors = _extract(load_model(recipe.model), task, recipe, examples, others)
    write_whole(path, tensor_bytes(tensors))
    return _bank(tensors)


def _bank(saved: dict[str, Tensor]) -> Bank:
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
    fit = fit_of(
        loaded.with_aggregator(_KeepsContext(recipe.context)).fit(shown.texts, shown.labels, **task.fit_options)
    )
    lm, examples, featuriser = fit.lm, fit.examples, fit.state
    queries = [Query(text) for text in fit.queries(others.texts)]
    new = featuriser.of_queries(lm, [*queries, *examples.class_queries])
    features = Features.join([featuriser.of_examples(lm, examples, list(range(len(examples)))), new[: len(queries)]])
    targets = examples.targets.tolist() + [fit.task.classes.index(label) for label in others.labels]
    return {
        "states": features.states.half().cpu(),  # unit vectors, so half precision is plenty
        "label_scores": features.label_scores.cpu(),
        "targets": torch.tensor(targets),
        "shown": torch.arange(len(targets)) < len(examples),
        "wordings": new.states[len(queries) :].half().cpu(),
    }
