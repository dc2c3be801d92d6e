"""Which rows to label next: first those that cover the file, and then those where a model is unsure.

A share is drawn at random, since only such rows can tell how good the model is.
"""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from batchicl.aggregators.reader.features import Featuriser, at_cue, averaged
from batchicl.learner import Learner
from batchicl.probes import ngrams, ridge
from batchicl.probes.scaler import Scaler
from batchicl.task.kinds.base import indicator_matrix
from batchicl.task.options import TaskOptions
from batchicl.task.task import Task
from batchicl.task.template import Fields
from batchicl.task.unlabelled import RANDOM_ONE_IN
from batchicl.utils.hashing import digest_of, package_digest, text_digest
from batchicl.utils.progress import progress_bar
from batchicl.utils.tensors import cached_tensors

# The sample has this many rows, and two more for each that is labelled. It is read and cached in shards.
SAMPLE_ROWS, SHARD_ROWS, MAX_ROWS = 600, 100, 2_500
MAX_CHARACTERS = 1_000
STATES = at_cue(5, 6, 7) + averaged(2, 4, 6, 7)
# Until there are this many labels, covering the file matters more than any model's doubts.
COVERING_LABELS = 16
COMPONENTS, PENALTY, UNSURE_SHARE = 48, 0.3, 0.25
# The cosine of the characters from which two texts are near copies.
NEAR_COPY = 0.9


class Suggestion(NamedTuple):
    row: int
    is_random: bool


def shuffled(texts: Sequence[Fields]) -> list[int]:
    """The first row of each distinct text, in an order that depends on content alone."""
    first = {text_digest(texts[row]): row for row in reversed(range(len(texts))) if any(map(str.strip, texts[row]))}
    return [first[digest] for digest in sorted(first)]


@torch.no_grad()
def suggest(
    learner: Learner,
    texts: Sequence[Fields],
    count: int,
    task: Task | None,
    skipped: Collection[Fields] = (),
    sample_rows: int = SAMPLE_ROWS,
) -> list[Suggestion]:
    """Rows of the `texts` that are neither the `task`'s examples nor `skipped`."""
    if not 0 < count <= MAX_ROWS // 2:
        raise ValueError(f"From 1 to {MAX_ROWS // 2:,} rows can be suggested at a time, not {count}.")
    examples = [task.texts[at] for at in task.content_order()[:MAX_ROWS]] if task else []
    done, order = set(map(text_digest, [*(task.texts + task.off_topic if task else ()), *skipped])), shuffled(texts)
    size = sample_rows + 2 * (len(done) + count) // SHARD_ROWS * SHARD_ROWS
    start = max(size - MAX_ROWS, 0)
    sample, is_open = order[start:size], [text_digest(texts[row]) not in done for row in order[:size]]
    if not sample:
        sample, start = order[-MAX_ROWS:], max(len(order) - MAX_ROWS, 0)
    at_random = [row for at, row in enumerate(order[:size]) if is_open[at] and not at % RANDOM_ONE_IN]
    choices = [at - start for at in range(start, start + len(sample)) if is_open[at] and at % RANDOM_ONE_IN]
    place_of = {text_digest(texts[row]): at for at, row in enumerate(sample)}
    read = [texts[row] for row in sample] + [text for text in examples if text_digest(text) not in place_of]
    place_of |= {text_digest(text): at for at, text in enumerate(read)}
    drawn = at_random[: (len(done) + count) // RANDOM_ONE_IN - len(done) // RANDOM_ONE_IN]
    if not choices:
        return [Suggestion(row, True) for row in at_random[:count]]
    states = torch.cat([_states(learner, read[: len(sample)]), _states(learner, read[len(sample) :])])
    labelled = [place_of[text_digest(text)] for text in examples]
    labels = [task.members[at] for at in task.content_order()[:MAX_ROWS]] if task and task.classes else []
    others = [at for at, text in enumerate(read) if text_digest(text) in done] + [
        place_of[key] for row in drawn if (key := text_digest(texts[row])) in place_of
    ]
    picks = choose(states, read, choices, labelled, labels, others, count - len(drawn))
    drawn = at_random[: count - len(picks)]
    # Spread evenly, so that any first part has its share of both.
    turns = [
        ((at + 0.5) / len(part), Suggestion(row, part is drawn))
        for part in ([sample[at] for at in picks], drawn)
        for at, row in enumerate(part)
    ]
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
    scaler = Scaler.fit(states, torch.full((len(states),), 1 / len(states)))
    points = normalize(scaler(states), dim=-1).flatten(1) / states.shape[1] ** 0.5
    by_field = [
        ngrams.TfidfIndex(list(zip(values)), ngrams.characters).cosines() for values in zip(*texts, strict=True)
    ]
    kernel, characters = points @ points.T, torch.from_numpy(np.min(by_field, 0))
    values, vectors = torch.linalg.eigh(kernel.double())
    reduced = normalize((vectors * values.clamp_min(0).sqrt())[:, -COMPONENTS:].float())
    similarity, weights, is_open = (
        reduced @ reduced.T,
        torch.ones(len(texts)),
        torch.zeros(len(texts), dtype=torch.bool),
    )
    is_open[choices] = True
    if len(labels) >= COVERING_LABELS and len(set(labels)) > 1:
        margins = _margins(kernel + characters / 2 + 1, labelled, labels)
        weights = (margins <= margins[choices].quantile(min(max(UNSURE_SHARE, 3 * count / len(choices)), 1))).float()
    cover, picks = torch.zeros(len(texts)), list[int]()
    for at in [*covered, *[None] * count]:
        if at is None:
            if not is_open.any():
                break
            gains = (similarity - cover).clamp_min(0) @ weights + len(texts) * weights
            picks.append(at := int(gains.masked_fill(~is_open, -1).argmax()))
        cover, is_open = cover.maximum(similarity[at]), is_open & (characters[at] < NEAR_COPY)
    return picks


def _margins(kernel: Tensor, labelled: list[int], labels: Sequence[tuple[int, ...]]) -> Tensor:
    """[texts] Under ridge regression, which needs no pass of the LM whatever the labels."""
    truth = torch.from_numpy(indicator_matrix(labels, sorted({label for row in labels for label in row}))).float()
    dual_coef = ridge.fit_dual(kernel[labelled][:, labelled], truth, torch.full((len(labelled),), PENALTY))[0]
    scores = kernel[:, labelled] @ dual_coef
    if any(len(row) != 1 for row in labels):
        return (scores - 0.5).abs().amin(1)
    return -scores.topk(2).values.diff()[:, 0]


def _states(learner: Learner, texts: Sequence[Fields]) -> Tensor:
    """[texts, states, hidden] on the host. The prompt names no class, so they hold whatever is labelled."""
    if not texts:
        return torch.empty(0)
    texts = [tuple(value[:MAX_CHARACTERS] for value in text) for text in texts]
    lm = learner.bind(Task([("a",) * len(texts[0])] * 2, ["a", "b"], TaskOptions(list_labels=False)), passages=False).lm
    featuriser, identity = Featuriser("zero_shot", [], torch.empty(0)), digest_of(learner.identity(), package_digest())
    folder = learner.engine.disk_cache.open_folder("features")

    def read(shard: Sequence[Fields]) -> Callable[[], dict[str, Tensor]]:
        return lambda: {"states": featuriser.of_texts(lm, shard).states.flatten(1, 2)[:, STATES].half().cpu()}

    parts = []
    with progress_bar(len(texts), "Reading a sample", "text", enabled=learner.progress) as bar:
        for shard in (texts[at : at + SHARD_ROWS] for at in range(0, len(texts), SHARD_ROWS)):
            path = folder and folder / f"{digest_of(identity, shard)}.safetensors"
            parts.append(cached_tensors(path, read(shard))["states"])
            bar.update(len(shard))
    return torch.cat(parts).float()
