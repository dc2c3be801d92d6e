"""The data module of the tagger's episodes, which hold the probes' scores for texts that they were not fitted on."""

import random
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from batchicl.aggregators.tagger.boundaries import inputs_of
from batchicl.aggregators.tagger.examples import labelled_windows
from batchicl.aggregators.tagger.probes import LabelledWindow, WordProbes, tags_of
from batchicl.aggregators.tagger.windows import DEPTHS, SHAPES, Window, latents_of
from batchicl.data.rows import Rows
from batchicl.data.tasks import TaskData
from batchicl.task.span_forms import Span
from batchicl.train.task_module import TaskModule
from batchicl.utils.hashing import digest_of
from batchicl.utils.tensors import cached_tensors
from batchicl.wrappers.binding import BoundTask
from batchicl.wrappers.engine import Engine

# The constants are rough choices, not tuned.
# An episode's queries have up to this many words in all.
QUERY_WORDS = 500
# This share of a family's episodes marks only some of the classes, as most users' tasks do.
SOME_CLASSES = 0.4
# Where the queries come from the training rows too, the examples take at most this percentage of the windows.
MAX_EXAMPLE_PERCENT = 80


class SpanEpisode(NamedTuple):
    """An episode holds the boundary network's inputs and the true tags, for the words of all its queries."""

    inputs: Tensor
    """The tensor has the shape [words, inputs]."""
    tags: Tensor
    """The tensor [words, 3] says whether each word starts a span, ends one, and is within one."""
    lengths: Tensor
    """The tensor [queries] has each query's number of words."""


class _ReadWindow(NamedTuple):
    """A window of a text, with its true spans and the LM's latents. A span may start before the window."""

    window: Window
    spans: list[Span]
    latents: Tensor

    @property
    def starting_classes(self) -> list[Any]:
        """Return the class of each span that starts within the window."""
        return [span.label for span in self.spans if span.start >= 0]

    def with_only(self, classes: list[Any]) -> "_ReadWindow":
        return self._replace(spans=[span for span in self.spans if span.label in classes])

    def tags(self) -> Tensor:
        length = len(self.window)
        clipped = [Span(max(start, 0), min(end, length), 0) for start, end, _ in self.spans]
        return tags_of(length, clipped)


class SpanEpisodes(TaskModule):
    """A data module that draws episodes from tasks of spans. The LM reads each task once.

    Args:
        dataset: The task or the tasks to train on, as for `TextEpisodes`.
        episodes: How many episodes each training task gives. They are the same in every epoch.
        validation_episodes: How many episodes each validation task gives.
        example_words: The least and the most words in an episode's examples.
        words: About how many words are read of each task's training rows. Half as many are read of its test rows.
        cache: Where latents and episodes are kept between runs.
    """

    def __init__(
        self,
        dataset: Any = None,
        episodes: int = 40,
        validation_episodes: int = 8,
        example_words: tuple[int, int] = (120, 2_500),
        words: int = 5_000,
        cache: str = "runs/latents",
        **tasks: Any,
    ) -> None:
        super().__init__(dataset=dataset, **tasks)
        if not self.train_tasks or not all(task.kind.has_spans for task in self.train_tasks + self.validation_tasks):
            raise ValueError("This config needs tasks of spans. Name them with --data.file or --data.folder.")
        if min(episodes, validation_episodes, words, *example_words) < 1:
            raise ValueError("episodes, validation_episodes, example_words and words start at 1.")
        self.episodes = episodes
        self.validation_episodes = validation_episodes
        self.example_words = example_words
        self.words = words
        self.cache = Path(cache)
        self.training: list[SpanEpisode] = []
        self.validation: list[SpanEpisode] = []

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if self.validation:
            return
        self.training = [episode for task in self.train_tasks for episode in self._episodes(task, training=True)]
        tasks = self.validation_tasks or self.train_tasks
        self.validation = [episode for task in tasks for episode in self._episodes(task, training=False)]

    def train_dataloader(self) -> Any:
        return self.loader(self.training, shuffle=True)

    def val_dataloader(self) -> Any:
        return self.loader(self.validation)

    @cached_property
    def _engine(self) -> Engine:
        engine = self.module.frozen_model().engine
        self.lm_identities[self.module.base_model] = engine.identity()
        return engine

    @torch.no_grad()
    def _episodes(self, task: TaskData, training: bool) -> list[SpanEpisode]:
        """Return a task's training or validation episodes, from the cache where they are there."""
        key = digest_of(self._engine.identity(), DEPTHS, asdict(task), self.words)
        train = self._read(task, task.pool(), self.words, f"{key}-0")
        test = self._read(task, task.test, self.words // 2, f"{key}-1")
        if training:
            # Without validation tasks, the test rows judge the run, so it must not train on them.
            if self.validation_tasks:
                train += test
            test = []

        episodes = []
        for number in range(self.episodes if training else self.validation_episodes):
            seed = digest_of(
                key, self.seed, training, number, self.example_words, self.has_one_task, len(train), SHAPES
            )
            draw = partial(self._draw, train, test, random.Random(seed))
            episodes.append(SpanEpisode(**cached_tensors(self.cache / f"{seed}.safetensors", draw)))
        return episodes

    def _read(self, task: TaskData, rows: Rows, words: int, key: str) -> list[_ReadWindow]:
        """Return the first windows of these rows, up to a number of words, with their cached latents."""
        # All rows are bound, so that the classes have the same numbers. Weights of 0 then leave out the other rows.
        bound = BoundTask(self._engine, task.task(Rows.join([task.train, task.test])))
        wanted_texts = {value for text in rows.texts for value in text.values()}
        weights = torch.tensor([float(query.fields[0] in wanted_texts) for query in bound.examples.queries])
        labelled = _first_within(list(labelled_windows(bound.lm, replace(bound.examples, weights=weights))), words)
        windows = [window for window, _ in labelled]

        def compute() -> dict[str, Tensor]:
            return {"latents": latents_of(bound.lm, windows).half().cpu()}

        latents = cached_tensors(self.cache / f"{key}.safetensors", compute)["latents"]
        # A window's latents include the word before it and the word after it.
        parts = latents.split([len(window) + 2 for window in windows])
        return [_ReadWindow(window, spans, part) for (window, spans), part in zip(labelled, parts, strict=True)]

    def _draw(self, train: list[_ReadWindow], test: list[_ReadWindow], chance: random.Random) -> dict[str, Tensor]:
        """Draw an episode's tensors. Its queries are windows of `test` or, without any, other windows of `train`."""
        classes = sorted({label for each in train for label in each.starting_classes})
        if not self.has_one_task and chance.random() < SOME_CLASSES:
            kept = chance.sample(classes, chance.randint(1, len(classes)))
            train = [each.with_only(kept) for each in train]
            test = [each.with_only(kept) for each in test]

        train = chance.sample(train, len(train))
        # A window with a span goes first, so that even a single example shows one.
        first_with_span = next(index for index, each in enumerate(train) if each.starting_classes)
        train.insert(0, train.pop(first_with_span))
        least, most = self.example_words
        example_words = least * (most / least) ** chance.random()  # This is log-uniform.

        if test:
            examples = _first_within(train, example_words)
            candidates = chance.sample(test, len(test))
        else:
            most_examples = max(1, MAX_EXAMPLE_PERCENT * len(train) // 100)
            examples = _first_within(train[:most_examples], example_words)
            candidates = train[len(examples) :] or train
        queries = _first_within(candidates, QUERY_WORDS)
        return _score_queries(examples, queries, class_count=classes[-1] + 1)._asdict()


def _score_queries(examples: list[_ReadWindow], queries: list[_ReadWindow], class_count: int) -> SpanEpisode:
    """Fit the probes on the examples, and return the episode of their scores for the queries."""
    labelled = [LabelledWindow(each.window, each.spans, 0) for each in examples]
    probes = WordProbes.fit(labelled, _joined_latents(examples), class_count)
    readings = probes.read([each.window for each in queries], _joined_latents(queries))
    span_count = sum(len(each.spans) for each in examples)
    return SpanEpisode(
        inputs=torch.cat([inputs_of(reading, span_count) for reading in readings]),
        tags=torch.cat([each.tags() for each in queries]),
        lengths=torch.tensor([len(each.window) for each in queries]),
    )


def _joined_latents(windows: list[_ReadWindow]) -> Tensor:
    return torch.cat([each.latents for each in windows]).float()


def _first_within(items: Sequence[Any], words: float) -> list[Any]:
    """Return the first items, up to a number of words but at least one. Each is a tuple that starts with a window."""
    running_words = accumulate(len(item[0]) for item in items)
    count = sum(total <= words for total in running_words)
    return list(items[: max(1, count)])
