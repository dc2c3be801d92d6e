"""The tagger: words' latents, probes on those, and a small trained network for the boundaries."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from safetensors.torch import load_file
from scipy.special import expit
from torch import Tensor
from torch.nn.functional import cross_entropy

from batchicl.aggregators.base import Aggregator, identity_of, register
from batchicl.aggregators.probes import Batch, fit_logistic
from batchicl.aggregators.tagger.boundaries import BoundaryNetwork, best_apart, likely_spans, log_likelihoods
from batchicl.aggregators.tagger.probes import FOLDS, LabelledWindow, WordProbes, WordScores, tags_of
from batchicl.aggregators.tagger.windows import Window, latents_of, windows_of
from batchicl.protocol import LM, Examples, Query
from batchicl.task.spans import Span, cut_words, find_affixes, words

SHIPPED = Path(__file__).with_name("boundaries.safetensors")
# The regressions take time with the cube of this, and memory with its square: about half a minute and 2 GB.
MAX_WORDS = 8_000
WORDS_PER_CHUNK = 4_096
# New texts' words are parted only if this share of the examples' spans cut a word. Fewer are slips of the mouse.
MIN_CUTTING_SHARE, MIN_PART_LETTERS = 0.2, 3
# Where the scale of the classes' scores starts, and the slope and intercept of the final calibration; and the
# penalties on moving them.
CLASS_SCALE, CLASS_SCALE_L2 = 7.0, 0.3
CALIBRATION = (1.0, 0.0)
CALIBRATION_L2 = (20.0, 5.0)


@dataclass(frozen=True)
class TaggerConfig:
    """The tagger's options."""

    threshold: float = 0.25
    """The score from which a span is given. F1 peaks at about half of its own best value."""
    width: int = 32
    """Of the boundary network."""

    def __post_init__(self) -> None:
        if not 0 <= self.threshold <= 1:
            raise ValueError(f"threshold is a probability, not {self.threshold!r}.")


@dataclass(frozen=True)
class TaggerState:
    """What the tagger keeps from a fit."""

    probes: WordProbes
    example_spans: int
    parts: frozenset[str] = frozenset()
    """See `word_parts`."""
    class_scale: float = CLASS_SCALE
    calibration: Sequence[float] = CALIBRATION


class HeldOut(NamedTuple):
    """The examples of one fold, as the other folds' probes score them."""

    number: int
    readings: list[WordScores]
    spans: list[list[Span]]


@register("tagger")
class TaggerAggregator(Aggregator):
    """Finds the spans of a text in one pass. At the default width, it has the shipped weights."""

    config_class = TaggerConfig
    config: TaggerConfig
    kinds = ("spans",)
    contexts = ()
    portable = True
    reads_whole_texts = uses_exact_matches = True

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.network = BoundaryNetwork(self.config.width)
        if self.config.width == TaggerConfig.width:
            self.load_state_dict(load_file(SHIPPED))

    @classmethod
    def untrained(cls, **options: Any) -> Self:
        tagger = cls(**options)
        tagger.network = BoundaryNetwork(tagger.config.width)
        return tagger

    def fit(self, lm: LM, examples: Examples) -> TaggerState:
        labelled = _choose_windows(lm, list(labelled_windows(lm, examples)))
        parts = word_parts(examples)
        latents = latents_of(lm, [each.window for each in labelled])
        classes = 1 + max(span.label for spans in examples.spans for span in spans)
        count = sum(len(each.spans) for each in labelled)
        if self.training:
            return TaggerState(WordProbes.fit(labelled, latents, classes), count, parts)

        def solve(rows: list[int]) -> list[Tensor]:
            state = TaggerState(WordProbes.fit(labelled, latents, classes), count, parts)
            state = self._calibrate(state, labelled, latents)
            numbers = torch.tensor([state.class_scale, *state.calibration])
            return [tensor[None] for tensor in (numbers, *state.probes.tensors())]

        # Through the cache, so that a save holds the solution.
        key = [[[each.window.pieces, each.window.context, each.spans] for each in labelled], classes, identity_of(self)]
        numbers, *tensors = (rows[0] for rows in lm.cached([key], solve, bare=True))
        class_scale, *calibration = numbers.tolist()
        return TaggerState(WordProbes.restore(labelled, tensors), count, parts, class_scale, calibration)

    def forward(self, lm: LM, state: TaggerState, queries: Sequence[Query]) -> Tensor:
        """[the words of all queries, 3] The nats for each one's starting a span, ending one, and being within one."""
        readings = self.readings(lm, state, ["\n".join(query.fields) for query in queries])
        return torch.cat([self.network(reading, state.example_spans) for reading in readings])

    def readings(self, lm: LM, state: TaggerState, texts: Sequence[str]) -> list[WordScores]:
        """For texts that each have a word."""
        of_texts = [windows_of(text, words(text, state.parts), lm.window) for text in texts]
        chunks: dict[int, list[Window]] = {}
        flat = list(chain.from_iterable(of_texts))
        for window, total in zip(flat, accumulate(map(len, flat)), strict=True):
            chunks.setdefault(total // WORDS_PER_CHUNK, []).append(window)
        parts = (part for chunk in chunks.values() for part in state.probes.read(chunk, latents_of(lm, chunk)))
        return [WordScores.join([next(parts) for _ in windows]) for windows in of_texts]

    def extract(self, lm: LM, state: TaggerState, texts: Sequence[str]) -> list[list[tuple[Span, float]]]:
        """Each text's spans in order, with their scores. A span's label is the index of its class."""
        edges = [words(text, state.parts) for text in texts]
        results = list[list[tuple[Span, float]]]([] for _ in texts)
        rows = [row for row, found in enumerate(edges) if found]
        readings = self.readings(lm, state, [texts[row] for row in rows])
        for row, candidates in zip(rows, self._candidates(state, readings), strict=True):
            slope, intercept = state.calibration
            scores = {span: float(expit(slope * odds + intercept)) for span, odds in candidates.items()}
            for span in best_apart(scores, self.config.threshold):
                results[row].append(
                    (Span(edges[row][span.start][0], edges[row][span.end - 1][1], span.label), scores[span])
                )
        return results

    def log_likelihoods(
        self, lm: LM, state: TaggerState, texts: Sequence[str], spans: Sequence[Sequence[Span]]
    ) -> Tensor:
        """[texts] Of just these spans, with their classes. It is what an adapter is trained on."""
        readings = self.readings(lm, state, texts)
        marked = [in_words(words(text, state.parts), row) for text, row in zip(texts, spans, strict=True)]
        potentials = [self.network(reading, state.example_spans).cpu() for reading in readings]
        totals = log_likelihoods(potentials, list(map(tags_of, map(len, potentials), marked))).unbind()
        results = []
        for total, reading, row in zip(totals, readings, marked, strict=True):
            if known := [span for span in row if span.label is not None]:
                scores = CLASS_SCALE * state.probes.class_scores(reading, [span[:2] for span in known])
                total = total - cross_entropy(scores, torch.tensor([span.label for span in known]), reduction="sum")
            results.append(total)
        return torch.stack(results)

    def _candidates(
        self, state: TaggerState, readings: Sequence[WordScores], fold: int = -1
    ) -> Iterator[dict[Span, float]]:
        """For each text: spans in words, each with its likeliest class, and the log-odds that both are right."""
        potentials = [self.network(reading, state.example_spans) for reading in readings]
        for reading, likely in zip(readings, likely_spans(potentials) if readings else (), strict=True):
            if not likely:
                yield {}
                continue
            best, labels = (
                (state.class_scale * state.probes.class_scores(reading, list(likely), fold)).softmax(1).max(1)
            )
            odds = (best * torch.tensor(list(likely.values()))).logit(1e-3)
            yield {
                Span(*span, label): value
                for span, label, value in zip(likely, labels.tolist(), odds.tolist(), strict=True)
            }

    @torch.no_grad()
    def _calibrate(self, state: TaggerState, labelled: Sequence[LabelledWindow], latents: Tensor) -> TaggerState:
        """On each example as the probes read it without its fold. A class of one fold is left out."""
        folds = list(_out_of_fold(state.probes, labelled, latents))
        counts = Counter(label for fold in folds for label in {span.label for row in fold.spans for span in row})
        classes = {label for label, count in counts.items() if count > 1}
        if not classes:
            return state
        state = replace(state, class_scale=_fit_class_scale(state.probes, folds, classes))
        return replace(state, calibration=self._fit_platt(state, folds, classes))

    def _fit_platt(self, state: TaggerState, folds: list[HeldOut], classes: set[int]) -> Sequence[float]:
        """The slope and intercept that turn a candidate's log-odds into those of its being right."""
        found = []
        for fold in folds:
            for candidates, truth in zip(self._candidates(state, fold.readings, fold.number), fold.spans, strict=True):
                found += [(odds, 1.0, span in truth) for span, odds in candidates.items() if span.label in classes]
        if not found:
            return CALIBRATION
        table = torch.tensor(found)
        batch = Batch.binary(table[:, :2], table[:, 2], torch.ones(len(table)))
        return fit_logistic([batch], torch.tensor(CALIBRATION), torch.tensor(CALIBRATION_L2)).tolist()


def _out_of_fold(probes: WordProbes, labelled: Sequence[LabelledWindow], latents: Tensor) -> Iterator[HeldOut]:
    by_window = latents.split([len(each.window) + 2 for each in labelled])
    for fold in sorted({each.fold for each in labelled}):
        rows = [row for row, each in enumerate(labelled) if each.fold == fold]
        windows = [labelled[row].window for row in rows]
        whole_spans = [
            [span for span in labelled[row].spans if 0 <= span.start < span.end <= len(labelled[row].window)]
            for row in rows
        ]
        yield HeldOut(fold, probes.read(windows, torch.cat([by_window[row] for row in rows]), fold), whole_spans)


def _fit_class_scale(probes: WordProbes, folds: list[HeldOut], classes: set[int]) -> float:
    scores, targets = [], []
    for fold in folds:
        for reading, spans in zip(fold.readings, fold.spans, strict=True):
            if known := [span for span in spans if span.label in classes]:
                scores.append(probes.class_scores(reading, [span[:2] for span in known], fold.number))
                targets += [span.label for span in known]
    inputs = torch.cat(scores)
    batch = Batch(inputs[..., None], torch.tensor(targets), torch.ones(len(targets)), torch.zeros_like(inputs))
    return max(float(fit_logistic([batch], torch.tensor([CLASS_SCALE]), CLASS_SCALE_L2)), 1.0)


def in_words(edges: Sequence[tuple[int, int]], spans: Sequence[Span]) -> list[Span]:
    """Spans of characters, as the words that they touch."""
    starts = [start for start, _ in edges]
    ends = [end for _, end in edges]
    return [Span(bisect_right(ends, start), bisect_left(starts, end), label) for start, end, label in spans]


def word_parts(examples: Examples) -> frozenset[str]:
    """Where spans lie within words, as in compounds: the pieces of those words, as `words` takes them."""
    texts = ["\n".join(query.fields) for query in examples.queries]
    affixes = find_affixes(texts, examples.spans)
    parts = set[str]()
    cutting = 0
    for text, spans in zip(texts, examples.spans, strict=True):
        for edges in cut_words(text, spans):
            cutting += len(edges) - 1
            pieces = [text[start:end].lower() for start, end in edges]
            lacks_prefix = f"{pieces[0]}-" in affixes and all(span.start != edges[0][0] for span in spans)
            lacks_suffix = f"-{pieces[-1]}" in affixes and all(span.end != edges[-1][1] for span in spans)
            # The stem that an affix leaves would only break up other words, as "Ann" would "Annabel".
            if not (lacks_prefix or lacks_suffix):
                parts.update(piece for piece in pieces if len(piece) >= MIN_PART_LETTERS and piece.isalpha())
    is_meant = cutting >= MIN_CUTTING_SHARE * sum(map(len, examples.spans))
    return frozenset(parts | affixes if is_meant else ())


def labelled_windows(lm: LM, examples: Examples) -> Iterator[tuple[Window, list[Span]]]:
    """Of the distinct examples, in an order that depends on content alone."""
    weights = examples.weights.tolist()
    order = examples.ranks.argsort().tolist()
    parts = word_parts(examples)
    for text, spans in dict.fromkeys(
        ("\n".join(examples.queries[at].fields), examples.spans[at]) for at in order if weights[at] > 0
    ):
        cuts = sorted({edge for span in spans for edge in span[:2]})
        edges = list[tuple[int, int]]()
        for start, end in words(text, parts):  # a span's edge within a word parts it
            edges += pairwise([start, *cuts[bisect_right(cuts, start) : bisect_left(cuts, end)], end])
        marked = in_words(edges, spans)
        for window in windows_of(text, edges, lm.window):
            near = marked[
                bisect_right(marked, window.first, key=lambda span: span.end) : bisect_left(
                    marked, window.first + len(window), key=lambda span: span.start
                )
            ]
            yield window, [Span(start - window.first, end - window.first, label) for start, end, label in near]


def _choose_windows(lm: LM, windows: list[tuple[Window, list[Span]]]) -> list[LabelledWindow]:
    """As many as `MAX_WORDS` allows. Those with the rarest classes go first, and a share of those without a span."""
    seen = Counter[Any]()
    turns = []
    for _, spans in windows:
        labels: set[Any] = {span.label for span in spans if span.start >= 0} or {None}
        turns.append(min(seen[label] for label in labels))
        seen.update(labels)
    order = sorted(range(len(windows)), key=turns.__getitem__)
    kept = sorted(
        row
        for row, total in zip(order, accumulate(len(windows[row][0]) for row in order), strict=True)
        if total <= MAX_WORDS or not turns[row]
    )
    if len(kept) < len(windows):
        lm.warn_once(f"The tagger learns from about {MAX_WORDS:,} of the examples' words, chosen to cover every class.")
    return [LabelledWindow(*windows[row], number % FOLDS) for number, row in enumerate(kept)]
