"""The search of a whole file for the rows that are likeliest to be of one class.

Three readers take turns, each slower than the last, and each on the best rows so far: the LM's table of token
embeddings, the sentence encoder, and the LM. In a large file, most rows that resemble a class's two examples belong to
no class at all. So a row must also differ from the rest of the file in the way that all the examples do.

Where a constant's comment tells of a trial, it was one like those of benchmarks/rare.py, on the tuning tasks.
"""

import re
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import logsumexp
from sklearn.covariance import shrunk_covariance
from sklearn.preprocessing import StandardScaler, normalize, scale
from torch.nn import functional

from batchicl.lm_model import LMModel, SentenceEncoder
from batchicl.lm_predictor import LMPredictor
from batchicl.prediction.predictor import Request
from batchicl.task.inputs import format_list
from batchicl.task.spelling import label_key
from batchicl.task.task import Task
from batchicl.task.template import Fields
from batchicl.task.unlabelled import shuffle_rows, to_read
from batchicl.utils.chunks import chunks
from batchicl.utils.hashing import text_digest
from batchicl.utils.progress import progress_bar

# The three budgets are in seconds, as `to_read` reckons them from sizes. This is the encoder's for the best rows. More
# rows for it found no more of the class, so it reads no more on a GPU.
ENCODER_SECONDS = 10.0
# This is the encoder's budget for the random rows that stand for the file. It is a rough choice.
BACKGROUND_SECONDS = 3.0
# This is the LM's budget for the shortlist. It is a rough choice.
LM_SECONDS = 5.0
# Whatever the budget, the encoder and the LM read this many rows for each that is asked for. Two found fewer.
ROWS_PER_PICK = 4
# No more rows pass the first step, however fast the models are. It bounds memory.
MAX_CANDIDATES = 5_000
# The table reads this many characters in all, shared equally by the rows. It is a rough choice that bounds the time.
TABLE_CHARACTERS = 200_000_000
# Each field's share is kept within these limits. The encoder reads up to the upper limit.
MIN_CHARACTERS = 200
MAX_CHARACTERS = 1_000
# This many random rows stand for the file. Four times as many did no better.
BACKGROUND_ROWS = 500
# Of the class and of the whole task, this many examples are read. The mean of more would hardly move.
MAX_EXAMPLES = 64
# The file's covariance is shrunk by this share towards a sphere. With a half, fewer rows were found.
SHRINKAGE = 0.85
# A file of one row has no variance at all. This is far below that of any other.
MIN_VARIANCE = 1e-8
# Scores grow slowly beyond this many standard deviations, so that one shared word cannot outweigh all other evidence.
SOFT_LIMIT = 2.0

Embedder = Callable[[Sequence[Fields]], np.ndarray]


class Weights(NamedTuple):
    """The weights of the three directions in which a row should differ from the file."""

    own: float
    """The weight of the direction towards the class's examples."""
    name: float
    """The weight of the direction towards the class's name or description, and away from the other classes'."""
    task: float
    """The weight of the direction towards all classes' examples, which show what kind of text the task is about."""


# These are rounded from a softmax regression on the tuning trials, for the table by itself and beside the encoder.
TABLE_ALONE = Weights(own=0.9, name=0.65, task=1.0)
TABLE_BESIDE_ENCODER = Weights(own=0.5, name=0.2, task=0.9)
ENCODER_BESIDE_TABLE = Weights(own=0.5, name=0.7, task=0.25)
# A text loses this much of its score for each standard deviation by which its log length is unlike the examples'.
LENGTH_WEIGHT = 0.7
# This is added to the variance of the examples' log lengths, since a few examples may be equally long by chance.
LENGTH_VARIANCE = 0.1
# A word is two letters or more, or one sign that stands by itself, such as an ideograph or an emoji.
_WORD = re.compile(r"[^\W\d_]{2,}|[^\x00-\u2000]")


class Clues(NamedTuple):
    """The texts that tell the search what to look for."""

    own: list[Fields]
    """The examples of the wanted class, or its name if it has none."""
    examples: list[Fields]
    """The examples of all classes."""
    names: list[Fields]
    """Each class's description, or else its name."""
    wanted: int
    """The index of the class that is looked for."""

    @classmethod
    def of(cls, task: Task, wanted: int) -> "Clues":
        """Gather the clues for one class of a task."""
        order = task.content_order()
        own = [task.texts[at] for at in order if wanted in task.members[at]]
        examples = [task.texts[at] for at in order]
        names: list[Fields] = [(name,) for name in map(task.descriptions.get, task.classes, task.wordings)]
        return cls(own[:MAX_EXAMPLES] or [names[wanted]], examples[:MAX_EXAMPLES], names, wanted)

    @property
    def is_name_telling(self) -> bool:
        """Whether the class's name has a word beyond those that all the names share.

        A name such as "3", "B" or "label_3" has none, and would mislead the search.
        """
        words = [set(_WORD.findall(name.casefold())) for (name,) in self.names]
        shared = set.intersection(*words) if len(words) > 1 else set()
        return bool(words[self.wanted] - shared)


class TokenTable:
    """An embedder that averages the LM's input embeddings. It takes no pass of the LM, and works in any script.

    Case, punctuation and common words count in full, since they tell one kind of text from another.
    """

    def __init__(self, model: LMModel, background: Sequence[Fields], characters: int) -> None:
        self._embeddings = model.token_embeddings()
        self._characters = characters
        tokens = torch.cat(self._distinct_tokens(background)).unique()
        self._centre = self._look_up(tokens).mean(0)

    def __call__(self, texts: Sequence[Fields]) -> np.ndarray:
        """Embed the texts as unit vectors [texts, width]."""
        bags = self._distinct_tokens(texts)
        # Only the tokens at hand are looked up, since a copy of a large LM's table would take gigabytes.
        tokens, places = torch.cat(bags).unique(return_inverse=True)
        vectors = functional.normalize(self._look_up(tokens) - self._centre)  # [tokens, width]
        starts = torch.tensor([0, *map(len, bags[:-1])]).cumsum(0)
        return functional.normalize(functional.embedding_bag(places, vectors, starts)).numpy()

    def _distinct_tokens(self, texts: Sequence[Fields]) -> list[torch.Tensor]:
        # After a space, the first word has the token that it has elsewhere.
        encoded = self._embeddings.encode([" " + _join(text, self._characters) for text in texts])
        return [torch.tensor(sorted(set(tokens)), dtype=torch.long) for tokens in encoded]

    def _look_up(self, tokens: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self._embeddings.look_up(tokens.numpy()))


class Discriminant:
    """A scorer of texts, by linear discriminants between the clues and a random sample of the file."""

    def __init__(self, embed: Embedder, clues: Clues, background: Sequence[Fields]) -> None:
        self._embed = embed
        embeddings = embed(background)
        self._centre = embeddings.mean(0)
        sample = normalize(embeddings - self._centre)  # [rows, width]

        own, names, examples = map(self._points, (clues.own, clues.names, clues.examples))
        # A bare name is most like other bare words. The mean of the names takes that likeness away.
        name = names[clues.wanted] - (names.mean(0) if len(names) > 1 else 0)
        if not clues.is_name_telling:
            name = np.zeros_like(name)
        directions = np.column_stack([own.mean(0), name, examples.mean(0)])  # [width, 3], as in `Weights`

        # The whitening plays down whatever varies much in the file anyway.
        covariance = shrunk_covariance(sample.T @ sample / len(sample), SHRINKAGE)
        covariance[np.diag_indices_from(covariance)] += MIN_VARIANCE
        self._coefficients = np.linalg.solve(covariance, directions)  # [width, 3]
        self._scaler = StandardScaler().fit(sample @ self._coefficients)

    def score(self, texts: Sequence[Fields], weights: Weights) -> np.ndarray:
        """Sum how far each text stands out from the file in the three directions [texts]."""
        deviations = self._scaler.transform(self._points(texts) @ self._coefficients)  # [texts, 3]
        return SOFT_LIMIT * np.arcsinh(deviations / SOFT_LIMIT) @ np.array(weights)

    def _points(self, texts: Sequence[Fields]) -> np.ndarray:
        return normalize(self._embed(texts) - self._centre)


@torch.no_grad()
def search(model: LMModel, texts: Sequence[Fields], label: Any, count: int, skipped: Collection[Fields]) -> list[int]:
    """Find the rows that are likeliest to be of a class, best first. Examples and `skipped` texts are passed over."""
    fit = model.predictor_
    task = fit.task.with_stand_ins().as_shown
    clues = Clues.of(task, _find_class(task, label))
    texts = list(map(task.shown, texts))
    done = {text_digest(task.shown(text)) for text in [*task.texts, *task.off_topic, *skipped]}
    # In this order, the first rows are a random sample, and no tie depends on the order of the file.
    rows = [row for row in shuffle_rows(texts) if text_digest(texts[row]) not in done]
    if not rows:
        return []
    least = ROWS_PER_PICK * count
    places, scores = _shortlist(model, clues, [texts[row] for row in rows], least)
    rows = [rows[at] for at in places]

    # The LM reads the best of the shortlist, and its two scores count as much each as the shortlist's own.
    shortlist = [texts[row] for row in rows]
    device_type = fit.examples.targets.device.type
    size = max(least, len(to_read(shortlist, (), LM_SECONDS, fit.weights_per_text, device_type)))
    verdicts = _judge_by_lm(fit, clues.wanted, shortlist[:size])
    final_scores = scale(scores[:size]) + verdicts
    return [rows[at] for at in _best(final_scores, count)]


def _find_class(task: Task, label: Any) -> int:
    for at, name in enumerate(task.classes):
        if label_key(name) == label_key(label):
            return at
    raise ValueError(f"There is no class {label!r}, but {format_list(task.classes)}. Give it an example first.")


def _shortlist(model: LMModel, clues: Clues, texts: Sequence[Fields], least: int) -> tuple[np.ndarray, np.ndarray]:
    """Rank the shuffled texts with no pass of the LM. Return the places of the best, in order, and their scores."""
    # Every row is ranked by the table, a chunk at a time.
    background = texts[:BACKGROUND_ROWS]
    fields = len(texts) * len(texts[0])
    characters = min(max(TABLE_CHARACTERS // fields, MIN_CHARACTERS), MAX_CHARACTERS)
    table = TokenTable(model, background, characters)
    by_table = Discriminant(table, clues, background)
    by_length = _score_lengths(texts, clues.examples)
    scores = by_length.copy()
    with progress_bar(len(texts), "Skimming", "text", enabled=model.progress) as bar:
        for chunk in chunks(len(texts)):
            scores[chunk] += by_table.score(texts[chunk], TABLE_ALONE)
            bar.update(len(texts[chunk]))
    places = _best(scores, MAX_CANDIDATES)
    encoder = model.predictor_.sentence_encoder()
    if encoder is None:
        return places, scores[places]

    # The encoder joins in on as many of the best as there is time for.
    candidates = [texts[at] for at in places]
    size = max(least, _count_readable(encoder, candidates, ENCODER_SECONDS))
    places, candidates = places[:size], candidates[:size]
    embed = partial(_encode, encoder, progress=model.progress)
    background = background[: _count_readable(encoder, background, BACKGROUND_SECONDS)]
    by_encoder = Discriminant(embed, clues, background)
    scores = by_length[places]
    scores += by_table.score(candidates, TABLE_BESIDE_ENCODER)
    scores += by_encoder.score(candidates, ENCODER_BESIDE_TABLE)
    order = _best(scores, size)
    return places[order], scores[order]


def _score_lengths(texts: Sequence[Fields], examples: Sequence[Fields]) -> np.ndarray:
    """Penalise texts [texts] that are far longer or shorter than the examples, which unit vectors do not show."""
    lengths = np.log1p([sum(map(len, text)) for text in texts])
    usual = np.log1p([sum(map(len, text)) for text in examples])
    return -LENGTH_WEIGHT * np.abs(lengths - usual.mean()) / np.sqrt(usual.var() + LENGTH_VARIANCE)


def _count_readable(encoder: SentenceEncoder, texts: Sequence[Fields], seconds: float) -> int:
    return len(to_read([(_join(text),) for text in texts], (), seconds, encoder.weights))


def _encode(encoder: SentenceEncoder, texts: Sequence[Fields], progress: bool) -> np.ndarray:
    parts = []
    with progress_bar(len(texts), "Comparing", "text", enabled=progress) as bar:
        for chunk in chunks(len(texts)):
            parts.append(encoder.embed(list(map(_join, texts[chunk]))).cpu().numpy())
            bar.update(len(parts[-1]))
    return np.concatenate(parts)


def _judge_by_lm(fit: LMPredictor, wanted: int, texts: Sequence[Fields]) -> np.ndarray:
    """Add the class's lead over the others to the likeness of the latents to its examples', as standard scores [texts].

    The lead alone is high for many a text of no class. A text that the LM cannot read comes last.
    """
    own = [at for at, members in enumerate(fit.support.members) if wanted in members]
    leads, likeness = np.full((2, len(texts)), np.nan)
    work = partial(fit.score_by_passages, details=True)
    for rows, scores in fit.in_batches(work, texts, fit.unreadable(texts, Request()), "Searching"):
        leads[rows] = scores.logits[:, wanted]
        if not fit.task.kind.multilabel:
            leads[rows] -= logsumexp(np.delete(scores.logits, wanted, 1), 1)
        likeness[rows] = 0
        if own and scores.similarity is not None:
            likeness[rows] = scores.similarity[:, own].mean(1)
    verdicts = np.full(len(texts), -np.inf)
    was_read = ~np.isnan(leads)
    if was_read.any():
        verdicts[was_read] = scale(leads[was_read]) + scale(likeness[was_read])
    return verdicts


def _join(text: Fields, characters: int = MAX_CHARACTERS) -> str:
    return "\n".join(value[:characters] for value in text)


def _best(scores: np.ndarray, count: int) -> np.ndarray:
    return np.argsort(-scores, kind="stable")[:count]
