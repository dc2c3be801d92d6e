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
from batchicl.task.indicators import indicator_matrix
from batchicl.task.markup import without_markup
from batchicl.task.task import Task
from batchicl.task.template import Fields
from batchicl.task.unlabelled import RANDOM_ONE_IN, shuffle_rows
from batchicl.utils import ngrams
from batchicl.utils.hashing import text_digest

# These constants are rough choices. benchmarks/labelling.py measures the method as a whole against random rows.

# Rows are chosen from a sample, which is read and cached in shards. It starts at this size.
SAMPLE_ROWS = 600
# The sample grows by this many rows for each that is labelled.
SAMPLE_GROWTH = 2
# Only this many of its latest rows are compared, since all pairs of them are.
MAX_ROWS = 2_500
# Texts are compared in this many principal components of their latents.
COMPONENTS = 48
# Until there are this many labels, covering the file matters more than any model's doubts.
COVERING_LABELS = 16
# The doubts are those of a ridge regression with this penalty. In its kernel, the characters have this weight against
# the latents.
PENALTY = 0.3
CHARACTER_WEIGHT = 0.5
# This share of the candidates counts as unsure, and at least so many rows for each pick.
UNSURE_SHARE = 0.25
UNSURE_ROWS_PER_PICK = 3
# Two texts are near copies if the cosine of their characters is at least this.
NEAR_COPY = 0.9
# Common messages come again in any month, so this share of the examples may be in a new file.
CHANCE_OVERLAP = 0.25
# New topics are looked for in this many rows, which the fitted model must read.
TOPIC_ROWS = 600


class Suggestion(NamedTuple):
    """A row to label, by its index, and whether it was drawn at random."""

    row: int
    is_random: bool


class Pool:
    """The rows that may be suggested, which are the first `size` of the shuffled file.

    One in `RANDOM_ONE_IN` of them is kept for drawing at random, and the others may be picked. `done` has the digests
    of the texts that are never suggested. The `taught` texts are never picked, but they may be drawn. A teacher is
    asked about the hardest rows, so a draw without them would flatter the model.
    """

    def __init__(self, texts: Sequence[Fields], done: Collection[str], size: int, taught: Collection[str] = ()) -> None:
        self.texts = texts
        self.labelled = {*done, *taught}
        order = shuffle_rows(texts)
        is_open = [text_digest(texts[row]) not in done for row in order[:size]]
        start = max(min(size, len(order)) - MAX_ROWS, 0)
        self.sample = order[start:size]
        """The rows that picks are compared with."""
        self.random_rows = [order[at] for at in range(0, len(is_open), RANDOM_ONE_IN) if is_open[at]]
        """The rows that may be drawn, in the order of drawing."""
        self.choices = [
            place
            for place, row in enumerate(self.sample)
            if (start + place) % RANDOM_ONE_IN and text_digest(texts[row]) not in self.labelled
        ]
        """The places in the `sample` of the rows that may be picked."""

    def draw_random(self, count: int) -> list[int]:
        """Return the first rows of the random order. A larger count gives the same rows, and more."""
        return self.random_rows[:count]

    def pick_diverse(self, model: LMModel, task: Task | None, drawn: list[int], count: int) -> list[int]:
        """Pick rows that are unlike the task's examples, the `drawn` rows and each other."""
        if not self.choices:
            return []
        examples, labels = [], []
        if task:
            order = task.content_order()[:MAX_ROWS]
            examples = [task.texts[at] for at in order]
            if task.classes:
                labels = [task.members[at] for at in order]

        # The texts to compare are the sample, followed by the examples that it lacks.
        sample = [self.texts[row] for row in self.sample]
        sampled = set(map(text_digest, sample))
        others = [text for text in examples if text_digest(text) not in sampled]
        texts = sample + others
        place_of = {text_digest(text): at for at, text in enumerate(texts)}
        labelled = [place_of[text_digest(text)] for text in examples]
        taken = {*self.labelled, *(text_digest(self.texts[row]) for row in drawn)}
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
    """Choose rows that are neither the `task`'s examples nor `skipped`. Only chance may draw a teacher's example.

    Rows of `new_topics` come first, and fill up to half of the `count`.
    """
    shown = task.shown if task else without_markup
    examples = list(zip(task.texts, task.origins, strict=True)) if task else []
    own = [text for text, origin in examples if not origin.is_taught]
    off_topic = task.off_topic if task else ()
    done = {text_digest(shown(text)) for text in [*own, *off_topic, *skipped]}
    taught = {text_digest(shown(text)) for text, origin in examples if origin.is_taught} - done
    labelled = done | taught
    topic_rows = [row for row in _take_turns(new_topics) if text_digest(shown(texts[row])) not in labelled]
    topic_rows = topic_rows[: count // 2]
    done |= {text_digest(shown(texts[row])) for row in topic_rows}
    count -= len(topic_rows)

    total = len(done) + count
    # The sample grows by whole shards, so that the cached ones stay valid.
    growth = SAMPLE_GROWTH * (total + len(taught)) // SHARD_ROWS * SHARD_ROWS
    pool = Pool(list(map(shown, texts)), done, sample_rows + growth, taught)
    # The random rows' share is kept over all calls together, however few rows each asks for.
    random_count = total // RANDOM_ONE_IN - len(done) // RANDOM_ONE_IN
    drawn = pool.draw_random(random_count)
    picked = pool.pick_diverse(model, task.as_shown if task else None, drawn, count - len(drawn))
    drawn = pool.draw_random(count - len(picked))  # random rows make up for any shortage of picks

    suggestions = [Suggestion(row, is_random=False) for row in topic_rows]
    return suggestions + _interleave(
        [Suggestion(row, is_random=False) for row in picked], [Suggestion(row, is_random=True) for row in drawn]
    )


def _take_turns(topics: Sequence[Topic]) -> list[int]:
    """List the topics' rows to label: each topic's first row, then each topic's second, and so on."""
    turns = zip_longest(*(topic.to_label for topic in topics))
    return [row for row in chain.from_iterable(turns) if row is not None]


def is_new_file(texts: Sequence[Fields], task: Task, skipped: Collection[Fields]) -> bool:
    """Tell whether labelling has yet to begin on these texts, while the task has examples from elsewhere.

    Examples that were chosen from the file cover it already, so only then is it worth a search for new topics.
    """
    present = set(map(text_digest, texts))
    labelled = {text_digest(text) for text in [*task.texts, *skipped]}
    return task.kind.has_classes and len(labelled & present) <= CHANCE_OVERLAP * len(labelled)


def _interleave(*parts: list[Suggestion]) -> list[Suggestion]:
    """Mix the lists evenly, so that any first few suggestions have their share of each list."""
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
    """Pick up to `count` of the `choices` by greedy facility location, and return their indices into the texts.

    Each pick is the most like the texts that nothing `covered` is like yet. With enough `labels`, which are those of
    the `labelled` texts, only the texts with the smallest margins count. `states` is [texts, states, hidden].
    """
    points = standardise(states)
    kernel = points @ points.T  # [texts, texts], as are the next two
    characters = _character_cosines(texts)
    similarity = _principal_cosines(kernel)

    weights = torch.ones(len(texts))
    if len(labels) >= COVERING_LABELS and len(set(labels)) > 1:
        margins = _margins(kernel + CHARACTER_WEIGHT * characters + 1, labelled, labels)  # the 1 is an intercept
        unsure_share = min(max(UNSURE_SHARE, UNSURE_ROWS_PER_PICK * count / len(choices)), 1)
        weights = (margins <= margins[choices].quantile(unsure_share)).float()

    is_open = torch.zeros(len(texts), dtype=torch.bool)
    is_open[choices] = True
    is_open &= (characters[covered] < NEAR_COPY).all(0)
    # Each text's cover is its similarity to the nearest text that is covered or picked.
    cover = similarity[covered].amax(0).clamp_min(0) if covered else torch.zeros(len(texts))
    picks: list[int] = []
    while len(picks) < count and is_open.any():
        added_cover = (similarity - cover).clamp_min(0) @ weights
        gains = added_cover + len(texts) * weights  # the bonus puts the unsure texts ahead of the others
        pick = int(gains.masked_fill(~is_open, -1).argmax())
        picks.append(pick)
        cover = cover.maximum(similarity[pick])
        is_open &= characters[pick] < NEAR_COPY
    return picks


def _character_cosines(texts: Sequence[Fields]) -> Tensor:
    """Return the cosines [texts, texts] of the texts' characters, in the field in which each pair differs most."""
    by_field = []
    for values in zip(*texts, strict=True):
        index = ngrams.TfidfIndex([(value,) for value in values], ngrams.characters)
        by_field.append(index.cosines())
    return torch.from_numpy(np.min(by_field, 0))


def _principal_cosines(kernel: Tensor) -> Tensor:
    """Return the texts' cosines [texts, texts] in the leading principal components of their kernel."""
    variances, axes = torch.linalg.eigh(kernel.double())  # from the smallest variance
    components = axes * variances.clamp_min(0).sqrt()
    reduced = normalize(components[:, -COMPONENTS:].float())
    return reduced @ reduced.T


def _margins(kernel: Tensor, labelled: list[int], labels: Sequence[tuple[int, ...]]) -> Tensor:
    """Return each text's margin [texts] under ridge regression, which needs no pass of the LM whatever the labels."""
    classes = sorted({label for row in labels for label in row})
    truth = torch.from_numpy(indicator_matrix(labels, classes)).float()
    penalties = torch.full((len(labelled),), PENALTY)
    dual_coef = probes.fit_dual(kernel[labelled][:, labelled], truth, penalties)[0]
    scores = kernel[:, labelled] @ dual_coef  # [texts, classes]
    is_multilabel = any(len(row) != 1 for row in labels)
    if is_multilabel:
        return (scores - 0.5).abs().amin(1)
    best, second = scores.topk(2).values.T
    return best - second
