"""Which rows to label next: first those that cover the file, and then those where a model is unsure.

A share is drawn at random, since only such rows can tell how good the model is.
"""

from collections.abc import Collection, Sequence
from itertools import chain, zip_longest
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from batchicl.aggregators import probes
from batchicl.app.common.sample_latents import SHARD_ROWS, read_states, standardise
from batchicl.app.summaries.topics.clusters import Topic
from batchicl.lm_model import LMModel
from batchicl.task.kinds import indicator_matrix
from batchicl.task.markup import without_markup
from batchicl.task.task import Task
from batchicl.task.template import Fields
from batchicl.task.unlabelled import RANDOM_ONE_IN, shuffle_rows
from batchicl.utils import ngrams
from batchicl.utils.hashing import text_digest

# The sample has this many rows, and two more for each that is labelled. It is read and cached in shards.
SAMPLE_ROWS, MAX_ROWS = 600, 2_500
# Until there are this many labels, covering the file matters more than any model's doubts.
COVERING_LABELS = 16
COMPONENTS, PENALTY, UNSURE_SHARE = 48, 0.3, 0.25
# The cosine of the characters from which two texts are near copies.
NEAR_COPY = 0.9
# Common messages come again in any month, so this share of the examples may be in a new file.
CHANCE_OVERLAP = 0.25
# New topics are looked for in this many rows, which the fitted model must read.
TOPIC_ROWS = 600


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

    def pick_diverse(self, model: LMModel, task: Task | None, drawn: list[int], count: int) -> list[int]:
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
        states = torch.cat([read_states(model, sample), read_states(model, others)])
        picks = choose(states, texts, self.choices, labelled, labels, covered, count)
        return [self.sample[at] for at in picks]


@torch.no_grad()
def suggest(
    model: LMModel,
    texts: Sequence[Fields],
    count: int,
    task: Task | None,
    skipped: Collection[Fields] = (),
    sample_rows: int = SAMPLE_ROWS,
    new_topics: Sequence[Topic] = (),
) -> list[Suggestion]:
    """Choose rows that are neither the `task`'s examples nor `skipped`. Those of `new_topics` come first."""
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
    picked = pool.pick_diverse(model, task.as_shown if task else None, drawn, count - len(drawn))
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
    points = standardise(states)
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


def _margins(kernel: Tensor, labelled: list[int], labels: Sequence[tuple[int, ...]]) -> Tensor:
    """[texts] Under ridge regression, which needs no pass of the LM whatever the labels."""
    truth = torch.from_numpy(indicator_matrix(labels, sorted({label for row in labels for label in row}))).float()
    dual_coef = probes.fit_dual(kernel[labelled][:, labelled], truth, torch.full((len(labelled),), PENALTY))[0]
    scores = kernel[:, labelled] @ dual_coef
    if any(len(row) != 1 for row in labels):
        return (scores - 0.5).abs().amin(1)
    return -scores.topk(2).values.diff()[:, 0]
