"""Which rows to label next: first those that cover the file, and then those where a model is unsure.

A share is drawn at random, since only such rows can tell how good the model is.
"""

from collections.abc import Callable, Collection, Sequence
from itertools import chain, zip_longest
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from batchicl.aggregators import probes
from batchicl.aggregators.probes import Scaler
from batchicl.aggregators.reader.features import Featuriser, at_cue, over_text
from batchicl.prediction.topics import Topic
from batchicl.task.kinds import indicator_matrix
from batchicl.task.markup import without_markup
from batchicl.task.spec import TaskSpec
from batchicl.task.task import Task
from batchicl.task.template import Fields
from batchicl.task.unlabelled import RANDOM_ONE_IN, shuffle_rows
from batchicl.utils import ngrams
from batchicl.utils.hashing import digest_of, package_digest, text_digest
from batchicl.utils.progress import progress_bar
from batchicl.utils.tensors import cached_tensors
from batchicl.wrappers.binding import BoundTask
from batchicl.wrappers.engine import Engine

# The sample has this many rows, and two more for each that is labelled. It is read and cached in shards.
SAMPLE_ROWS, SHARD_ROWS, MAX_ROWS = 600, 100, 2_500
MAX_CHARACTERS = 1_000
STATES = at_cue(5, 6, 7) + over_text(2, 4, 6, 7)
# Until there are this many labels, covering the file matters more than any model's doubts.
COVERING_LABELS = 16
COMPONENTS, PENALTY, UNSURE_SHARE = 48, 0.3, 0.25
# The cosine of the characters from which two texts are near copies.
NEAR_COPY = 0.9
# Common messages come again in any month, so this share of the examples may be in a new file.
CHANCE_OVERLAP = 0.25
# New topics are looked for in this many rows, which the fitted model must read.
TOPIC_ROWS = 600
ENCODER_WEIGHT = 2.0  # against the latents, in the search for topics. Chosen on tuning tasks.


class Suggestion(NamedTuple):
    row: int
    is_random: bool


class Pool:
    """The rows that may be suggested. Every few of them, by their place in the shuffled file, are kept for drawing."""

    def __init__(self, texts: Sequence[Fields], done: Collection[str], size: int) -> None:
        self.texts = texts
        self.done = done  # digests
        order = shuffle_rows(texts)
        is_open = [text_digest(texts[row]) not in done for row in order[:size]]
        start = max(min(size, len(order)) - MAX_ROWS, 0)
        self.sample = order[start:size]
        self.random_rows = [order[at] for at in range(0, len(is_open), RANDOM_ONE_IN) if is_open[at]]
        self.choices = [at - start for at in range(start, len(is_open)) if is_open[at] and at % RANDOM_ONE_IN]

    def draw_random(self, count: int) -> list[int]:
        return self.random_rows[:count]

    def pick_diverse(self, engine: Engine, task: Task | None, drawn: list[int], count: int) -> list[int]:
        """Rows unlike the task's examples, the `drawn` rows and each other."""
        if not self.choices:
            return []
        order = task.content_order()[:MAX_ROWS] if task else []
        examples = [task.texts[at] for at in order] if task else []
        labels = [task.members[at] for at in order] if task and task.classes else []
        sample = [self.texts[row] for row in self.sample]
        sampled = set(map(text_digest, sample))
        others = [text for text in examples if text_digest(text) not in sampled]
        texts = sample + others
        place_of = {text_digest(text): at for at, text in enumerate(texts)}
        labelled = [place_of[text_digest(text)] for text in examples]
        taken = {*self.done, *(text_digest(self.texts[row]) for row in drawn)}
        covered = [at for digest, at in place_of.items() if digest in taken]
        states = torch.cat([_read_states(engine, sample), _read_states(engine, others)])
        picks = choose(states, texts, self.choices, labelled, labels, covered, count)
        return [self.sample[at] for at in picks]


@torch.no_grad()
def suggest(
    engine: Engine,
    texts: Sequence[Fields],
    count: int,
    task: Task | None,
    skipped: Collection[Fields] = (),
    sample_rows: int = SAMPLE_ROWS,
    new_topics: Sequence[Topic] = (),
) -> list[Suggestion]:
    """Choose rows that are neither the `task`'s examples nor `skipped`. Those of `new_topics` come first."""
    _check_count(count)
    shown = task.shown if task else without_markup
    known = (*task.texts, *task.off_topic) if task else ()
    done = {text_digest(shown(text)) for text in [*known, *skipped]}
    in_turns = chain.from_iterable(zip_longest(*(topic.to_label for topic in new_topics)))
    first = [row for row in in_turns if row is not None and text_digest(shown(texts[row])) not in done][: count // 2]
    done |= {text_digest(shown(texts[row])) for row in first}
    count -= len(first)
    total = len(done) + count
    pool = Pool(list(map(shown, texts)), done, sample_rows + 2 * total // SHARD_ROWS * SHARD_ROWS)
    drawn = pool.draw_random(total // RANDOM_ONE_IN - len(done) // RANDOM_ONE_IN)
    picked = pool.pick_diverse(engine, task.as_shown if task else None, drawn, count - len(drawn))
    drawn = pool.draw_random(count - len(picked))
    others = _interleave([Suggestion(row, False) for row in picked], [Suggestion(row, True) for row in drawn])
    return [*(Suggestion(row, False) for row in first), *others]


def is_new_file(texts: Sequence[Fields], task: Task, skipped: Collection[Fields]) -> bool:
    """Tell whether labelling has yet to begin on these texts, while the task has examples from elsewhere.

    Examples that were chosen from the file cover it already, so only then is it worth a search for new topics.
    """
    present = set(map(text_digest, texts))
    labelled = {text_digest(text) for text in [*task.texts, *skipped]}
    return task.kind.has_classes and len(labelled & present) <= CHANCE_OVERLAP * len(labelled)


def _interleave(*parts: list[Suggestion]) -> list[Suggestion]:
    """Evenly, so that any first few have their share of each part."""
    turns = [((at + 0.5) / len(part), suggestion) for part in parts for at, suggestion in enumerate(part)]
    return [suggestion for _, suggestion in sorted(turns)]


def choose(
    states: Tensor,
    texts: Sequence[Fields],
    choices: list[int],
    labelled: list[int],
    labels: Sequence[tuple[int, ...]],
    covered: list[int],
    count: int,
) -> list[int]:
    """Greedy facility location: each pick is the most like the texts that nothing labelled is like yet.

    `states` is [texts, states, hidden]. With enough `labels`, only the texts with the smallest margins count.
    """
    points = _standardise(states)
    by_field = [
        ngrams.TfidfIndex(list(zip(values)), ngrams.characters).cosines() for values in zip(*texts, strict=True)
    ]
    kernel = points @ points.T
    characters = torch.from_numpy(np.min(by_field, 0))
    values, vectors = torch.linalg.eigh(kernel.double())
    reduced = normalize((vectors * values.clamp_min(0).sqrt())[:, -COMPONENTS:].float())
    similarity = reduced @ reduced.T
    weights = torch.ones(len(texts))
    is_open = torch.zeros(len(texts), dtype=torch.bool)
    is_open[choices] = True
    if len(labels) >= COVERING_LABELS and len(set(labels)) > 1:
        margins = _margins(kernel + characters / 2 + 1, labelled, labels)
        weights = (margins <= margins[choices].quantile(min(max(UNSURE_SHARE, 3 * count / len(choices)), 1))).float()
    cover = similarity[covered].amax(0).clamp_min(0) if covered else torch.zeros(len(texts))
    is_open &= (characters[covered] < NEAR_COPY).all(0)
    picks: list[int] = []
    while len(picks) < count and is_open.any():
        gains = (similarity - cover).clamp_min(0) @ weights + len(texts) * weights
        picks.append(int(gains.masked_fill(~is_open, -1).argmax()))
        cover = cover.maximum(similarity[picks[-1]])
        is_open &= characters[picks[-1]] < NEAR_COPY
    return picks


def _standardise(states: Tensor) -> Tensor:
    """[texts, width] Of unit length."""
    scaler = Scaler.fit(states, torch.full((len(states),), 1 / len(states)))
    return normalize(scaler(states), dim=-1).flatten(1) / states.shape[1] ** 0.5


@torch.no_grad()
def embed(engine: Engine, texts: Sequence[Fields]) -> np.ndarray:
    """[texts, width] The LM's latents, beside the embeddings of any encoder that can read the texts."""
    parts = [_standardise(_read_states(engine, texts))]
    if encoder := engine.encoder_for(texts):
        embeddings = encoder.embed(["\n".join(text) for text in texts]).cpu()
        parts.append(ENCODER_WEIGHT * normalize(embeddings - embeddings.mean(0)))
    return torch.cat(parts, 1).numpy()


def _check_count(count: int) -> None:
    if not 0 < count <= MAX_ROWS // 2:
        raise ValueError(f"From 1 to {MAX_ROWS // 2:,} rows can be suggested at a time, not {count}.")


def _margins(kernel: Tensor, labelled: list[int], labels: Sequence[tuple[int, ...]]) -> Tensor:
    """[texts] Under ridge regression, which needs no pass of the LM whatever the labels."""
    truth = torch.from_numpy(indicator_matrix(labels, sorted({label for row in labels for label in row}))).float()
    dual_coef = probes.fit_dual(kernel[labelled][:, labelled], truth, torch.full((len(labelled),), PENALTY))[0]
    scores = kernel[:, labelled] @ dual_coef
    if any(len(row) != 1 for row in labels):
        return (scores - 0.5).abs().amin(1)
    return -scores.topk(2).values.diff()[:, 0]


def _read_states(engine: Engine, texts: Sequence[Fields]) -> Tensor:
    """[texts, states, hidden] on the host. The prompt names no class, so they hold whatever is labelled."""
    if not texts:
        return torch.empty(0)
    texts = [tuple(value[:MAX_CHARACTERS] for value in text) for text in texts]
    lm = BoundTask(engine, Task.parse([("a",) * len(texts[0])] * 2, ["a", "b"], TaskSpec(list_labels=False))).lm
    featuriser = Featuriser("zero_shot", [], torch.empty(0))
    identity = digest_of(engine.identity(), package_digest())
    folder = engine.disk_cache.open_folder("features")

    def read(shard: Sequence[Fields]) -> Callable[[], dict[str, Tensor]]:
        return lambda: {"states": featuriser.of_texts(lm, shard).states.flatten(1, 2)[:, STATES].half().cpu()}

    parts = []
    with progress_bar(len(texts), "Reading a sample", "text", enabled=engine.progress) as bar:
        for shard in (texts[at : at + SHARD_ROWS] for at in range(0, len(texts), SHARD_ROWS)):
            path = folder and folder / f"{digest_of(identity, shard)}.safetensors"
            parts.append(cached_tensors(path, read(shard))["states"])
            bar.update(len(shard))
    return torch.cat(parts).float()
