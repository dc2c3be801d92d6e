"""Trains the tagger's boundary network, on the probes' scores for texts that they were not fitted on."""

import random
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from batchicl.aggregators.tagger.aggregator import TaggerAggregator, labelled_windows
from batchicl.aggregators.tagger.boundaries import best_apart, inputs_of, likely_spans, log_likelihoods
from batchicl.aggregators.tagger.probes import LabelledWindow, WordProbes, tags_of
from batchicl.aggregators.tagger.windows import DEPTHS, SHAPES, Window, latents_of
from batchicl.data.rows import Rows
from batchicl.data.tasks import TaskData
from batchicl.lm_model import LMModel
from batchicl.task.spans import Span
from batchicl.train.base_module import AggregatorModule
from batchicl.train.task_module import TaskModule
from batchicl.utils import autocast
from batchicl.utils.hashing import digest_of
from batchicl.utils.location import ADAPTER_WEIGHTS
from batchicl.utils.tensors import cached_tensors
from batchicl.wrappers.binding import BoundTask
from batchicl.wrappers.engine import Engine

QUERY_WORDS = 500
# The share of a family's episodes that mark only some of the classes, as most users' tasks do.
SOME_CLASSES = 0.4


class SpanEpisode(NamedTuple):
    inputs: Tensor  # [the words of all queries, inputs]
    tags: Tensor  # [the words of all queries, 3]
    lengths: Tensor  # [queries]


class _Read(NamedTuple):
    window: Window
    spans: list[Span]
    latents: Tensor


class SpanEpisodes(TaskModule):
    """Episodes from tasks of spans. The LM reads each task once.

    Args:
        episodes: For each training task. They are the same in every epoch.
        validation_episodes: For each task that validates.
        example_words: The least and the most words in an episode's examples.
        words: About how many are read of each task's training rows. Half as many are read of its test rows.
        cache: Where latents and episodes are kept between runs.
    """

    def __init__(
        self,
        episodes: int = 40,
        validation_episodes: int = 8,
        example_words: tuple[int, int] = (120, 2_500),
        words: int = 5_000,
        cache: str = "runs/latents",
        **tasks: Any,
    ) -> None:
        super().__init__(**tasks)
        if not self.train_tasks or not all(task.kind.has_spans for task in self.train_tasks + self.validation_tasks):
            raise ValueError("This config needs tasks of spans. Name them with --data.file or --data.folder.")
        if min(episodes, validation_episodes, words, *example_words) < 1:
            raise ValueError("episodes, validation_episodes, example_words and words start at 1.")
        self.counts = {True: episodes, False: validation_episodes}
        self.example_words = example_words
        self.words = words
        self.cache = Path(cache)

    def setup(self, stage: str) -> None:
        _ = self.episodes  # outside of Lightning's inference mode

    def train_dataloader(self) -> DataLoader:
        return self.loader(self.episodes[True], shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return self.loader(self.episodes[False])

    @cached_property
    def episodes(self) -> dict[bool, list[SpanEpisode]]:
        """By whether they are for training."""
        tasks = {True: self.train_tasks, False: self.validation_tasks or self.train_tasks}
        return {
            training: [e for task in part for e in self._episodes(task, training)] for training, part in tasks.items()
        }

    @cached_property
    def _engine(self) -> Engine:
        trainer: Any = self.trainer
        name = trainer.lightning_module.base_model
        engine = LMModel.from_pretrained(name, device=trainer.strategy.root_device).engine
        self.lm_identities[name] = engine.identity()
        return engine

    @torch.no_grad()
    def _episodes(self, task: TaskData, training: bool) -> list[SpanEpisode]:
        key = digest_of(self._engine.identity(), DEPTHS, asdict(task), self.words)
        train, test = (
            self._read(task, rows, self.words // (1 + n), f"{key}-{n}")
            for n, rows in enumerate([task.pool(), task.test])
        )
        # The test rows of a lone task judge the run, so it must not train on them.
        train, test = (train + test, []) if training and self.validation_tasks else (train, [] if training else test)
        episodes = []
        for number in range(self.counts[training]):
            seed = digest_of(
                key, self.seed, training, number, self.example_words, self.has_one_task, len(train), SHAPES
            )
            draw = partial(self._episode, train, test, random.Random(seed))
            episodes.append(SpanEpisode(**cached_tensors(self.cache / f"{seed}.safetensors", draw)))
        return episodes

    def _read(self, task: TaskData, rows: Rows, words: int, key: str) -> list[_Read]:
        everything = task.task(Rows.join([task.train, task.test]))  # so that the classes have the same numbers
        bound = BoundTask(self._engine, everything)
        wanted = {value for text in rows.texts for value in text.values()}
        weights = torch.tensor([float(query.fields[0] in wanted) for query in bound.examples.queries])
        windows = _within(list(labelled_windows(bound.lm, replace(bound.examples, weights=weights))), words)
        latents = cached_tensors(
            self.cache / f"{key}.safetensors",
            lambda: {"latents": latents_of(bound.lm, [w for w, _ in windows]).half().cpu()},
        )["latents"]
        return [
            _Read(window, spans, part)
            for (window, spans), part in zip(windows, latents.split([len(w) + 2 for w, _ in windows]), strict=True)
        ]

    def _episode(self, train: list[_Read], test: list[_Read], chance: random.Random) -> dict[str, Tensor]:
        classes = sorted({span.label for each in train for span in each.spans if span.start >= 0})
        if not self.has_one_task and chance.random() < SOME_CLASSES:
            kept = chance.sample(classes, chance.randint(1, len(classes)))
            train, test = (
                [e._replace(spans=[s for s in e.spans if s.label in kept]) for e in part] for part in (train, test)
            )
        train = chance.sample(train, len(train))
        (least, most) = self.example_words
        train.insert(0, train.pop(next(at for at, each in enumerate(train) if any(s.start >= 0 for s in each.spans))))
        examples = _within(
            train if test else train[: max(1, 4 * len(train) // 5)], least * (most / least) ** chance.random()
        )
        queries = _within(chance.sample(test, len(test)) or train[len(examples) :] or train, QUERY_WORDS)
        labelled = [LabelledWindow(each.window, each.spans, 0) for each in examples]
        probes = WordProbes.fit(labelled, torch.cat([each.latents for each in examples]).float(), classes[-1] + 1)
        readings = probes.read([each.window for each in queries], torch.cat([each.latents for each in queries]).float())
        count = sum(len(each.spans) for each in examples)
        lengths = [len(each.window) for each in queries]
        clipped = (
            [Span(max(start, 0), min(end, size), 0) for start, end, _ in each.spans]
            for each, size in zip(queries, lengths, strict=True)
        )
        inputs = [inputs_of(reading, count) for reading in readings]
        tags = list(map(tags_of, lengths, clipped))
        return SpanEpisode(torch.cat(inputs), torch.cat(tags), torch.tensor(lengths))._asdict()


class TaggerModule(AggregatorModule):
    """Trains the tagger on `SpanEpisodes`, with the LM frozen."""

    aggregator: TaggerAggregator

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        if (start := self.saved_start()) and start.has(ADAPTER_WEIGHTS):
            raise ValueError(f"{start.location} has an adapter, which this config would drop. Use --config lora.")
        self.aggregator = self.build(TaggerAggregator)  # type: ignore[assignment]

    def forward(self, episode: SpanEpisode) -> list[Sequence[Tensor]]:
        """Each query's potentials, and its tags. They are on the host, since a GPU would be waited for at each word."""
        potentials = self.aggregator.network.potentials(episode.inputs)
        return [part.cpu().split(episode.lengths.tolist()) for part in (potentials, episode.tags)]

    def loss(self, episode: SpanEpisode) -> Tensor:
        return -log_likelihoods(*self(episode)).mean().to(self.device)

    @autocast.suspend()
    def validation_step(self, episode: SpanEpisode) -> None:
        potentials, tags = self(episode)
        found = [best_apart(likely, self.aggregator.config.threshold) for likely in likely_spans(potentials)]
        edges = ((part[:, 0].nonzero()[:, 0].tolist(), (part[:, 1].nonzero()[:, 0] + 1).tolist()) for part in tags)
        self.record_spans(log_likelihoods(potentials, tags), found, [list(zip(*pair, strict=True)) for pair in edges])


def _within(rows: Sequence[Any], words: float) -> list[Any]:
    """The first, each of which starts with its window, up to that many words. There is at least one."""
    return list(rows[: max(1, sum(total <= words for total in accumulate(len(row[0]) for row in rows)))])
