"""Banks, from which episodes are drawn: a frozen LM's features for a sample of a task's rows, cached on disk."""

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
from batchicl.utils.hashing import digest_of
from batchicl.utils.tensors import cached_tensors
from batchicl.wrappers.binding import BoundTask

# Beside the context's examples, each class gets at least this many rows, so that it has some for queries. It is a
# rough choice, not tuned.
MIN_FURTHER_ROWS = 3
_TENSOR_NAMES = [field.name for field in fields(Features) if field.name != "texts"]


@dataclass(frozen=True)
class BankRecipe:
    """A recipe describes one pass of an LM over every task."""

    model: str = ""
    """This LM reads the tasks. By default it is the base model."""
    context: Context = "parallel"
    shots: int = 4
    """The context has this many examples of each class."""
    rows: int = 64
    """This many further rows are read, or three for each class if that is more."""
    max_classes: int = 24
    seed: int = 0
    encoder: str | None = None
    """This sentence encoder reads the rows too. Half of the training episodes do without it."""
    pairs: float = 0.0
    """A task of pairs is also derived from this share of the training tasks."""


@dataclass(frozen=True)
class FeatureSet:
    """A bank holds the features and the classes of some rows of a task."""

    features: Features
    targets: Tensor
    """The tensor [rows] has each row's class."""
    shown: Tensor
    """The tensor [rows] says which rows are the context's examples, which were read leave-one-out."""
    wordings: Features
    """These are the features of the classes' names."""


def cached_bank(
    task: TaskData, recipe: BankRecipe, folder: Path, lm_identity: Any, load_model: Callable[[], LMModel]
) -> FeatureSet:
    """Return a task's bank from the cache in `folder`. The LM is loaded and run only if the bank is not there."""
    shown, others = _sample(task, recipe)
    settings = asdict(replace(recipe, pairs=0.0))  # `pairs` adds other tasks, and changes nothing in this one.
    key = digest_of(lm_identity, settings, task.fit_options, asdict(shown), asdict(others))
    if task.saved:  # A saved start's wording may rename the labels.
        key = digest_of(key, asdict(task.saved))
    saved = cached_tensors(folder / f"{key}.safetensors", lambda: _extract(load_model(), task, recipe, shown, others))

    # The cache holds no texts. Its features are those of the shown rows, then the other rows, then the wordings.
    parsed = task.task(shown)
    texts = [parsed.texts[index] for index in parsed.canonical_order()]
    texts += parsed.read_texts(others.texts)
    texts += [(wording,) * len(parsed.template.fields) for wording in parsed.wordings]
    features = Features(texts, *(saved[name] for name in _TENSOR_NAMES))
    row_count = len(saved["targets"])
    return FeatureSet(features[:row_count], saved["targets"], saved["shown"], wordings=features[row_count:])


def _sample(task: TaskData, recipe: BankRecipe) -> tuple[Rows, Rows]:
    """Draw the context's examples, and further rows with other texts."""
    chance = random.Random(f"{task.name} {recipe.seed}")
    all_classes = sorted(set(task.train.labels))
    classes = chance.sample(all_classes, min(len(all_classes), recipe.max_classes))
    further_per_class = max(MIN_FURTHER_ROWS, recipe.rows // len(classes))
    drawn = task.draw(recipe.shots + further_per_class, recipe.seed)
    row_of_text = {tuple(text.values()): row for row, text in enumerate(drawn.texts)}
    rows_by_class = [[row for row in row_of_text.values() if drawn.labels[row] == label] for label in classes]
    if sum(len(rows) > recipe.shots for rows in rows_by_class) < 2:
        raise ValueError(
            f"{task.name} has too few rows: training and validation each need two classes with over {recipe.shots}. "
            f"In one file, that is {3 * recipe.shots + 3} rows a class."
        )
    shown = drawn.take(row for rows in rows_by_class for row in rows[: recipe.shots])
    others = drawn.take(row for rows in rows_by_class for row in rows[recipe.shots :])
    return shown, others


@torch.no_grad()
def _extract(model: LMModel, task: TaskData, recipe: BankRecipe, shown: Rows, others: Rows) -> dict[str, Tensor]:
    """Run the LM on the rows and the classes' wordings, and return the tensors to cache."""
    bound = BoundTask(model.engine.with_plain_prompts, task.task(shown))
    lm = bound.lm
    examples = bound.examples
    context = "zero_shot" if lm.why_not(recipe.context) else recipe.context
    featuriser = Featuriser.choose(lm, examples, context)
    queries = [Query(text) for text in bound.task.read_texts(others.texts)]
    query_features = featuriser.of_queries(lm, [*queries, *examples.class_queries])
    example_features = featuriser.of_examples(lm, examples, list(range(len(examples))))
    features = Features.join([example_features, query_features])
    targets = examples.targets.tolist() + [bound.task.classes.index(label) for label in others.labels]

    # All features but the label scores are of unit length, so half precision is plenty for them.
    tensors = {name: tensor.half().cpu() for name, tensor in zip(_TENSOR_NAMES, features.tensors, strict=True)}
    tensors["label_scores"] = features.label_scores.cpu()
    tensors["targets"] = torch.tensor(targets)
    tensors["shown"] = torch.arange(len(targets)) < len(examples)
    return tensors
