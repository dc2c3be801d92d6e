"""The tagger as an `Aggregator`. The package's docstring defines its terms, and maps its stages to files."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import cross_entropy

from batchicl.aggregators.base import Aggregator, identity_of
from batchicl.aggregators.registry import register
from batchicl.aggregators.tagger.boundaries import BoundaryNetwork, best_apart, log_likelihoods
from batchicl.aggregators.tagger.calibration import CLASS_SCALE, Calibration, SpanProposer, calibrate
from batchicl.aggregators.tagger.examples import choose_windows, in_words, labelled_windows, word_parts
from batchicl.aggregators.tagger.probes import WordProbes, WordScores, tags_of
from batchicl.aggregators.tagger.windows import Window, latents_of, windows_of
from batchicl.protocol import LM, Examples, Query
from batchicl.task.span_forms import Span
from batchicl.task.span_words import words

SHIPPED = Path(__file__).with_name("boundaries.safetensors")
# The latents of about this many words are held at a time, which bounds memory. The number is not tuned.
WORDS_PER_CHUNK = 4_096


@dataclass(frozen=True)
class TaggerConfig:
    """The tagger takes these options."""

    threshold: float = 0.25
    """A span is given if its probability reaches this threshold. For calibrated probabilities, the best threshold is
    half of the best F1 that can be reached (Lipton et al., 2014), so 0.25 suits an F1 of about 0.5."""
    width: int = 32
    """The boundary network has this width."""

    def __post_init__(self) -> None:
        if not 0 <= self.threshold <= 1:
            raise ValueError(f"threshold is a probability, not {self.threshold!r}.")


@dataclass(frozen=True)
class TaggerState:
    """The state holds what the tagger keeps from a fit."""

    probes: WordProbes
    example_spans: int
    """The probes learned from this many spans, which the boundary network is told."""
    parts: frozenset[str]
    """New texts' words are cut at these pieces and affixes, which `word_parts` finds."""
    calibration: Calibration


@register("tagger")
class TaggerAggregator(Aggregator):
    """The tagger finds a text's spans in one pass, by ridge regressions on each word's latents.

    At the default width, it has the shipped weights.
    """

    config_class = TaggerConfig
    config: TaggerConfig
    kinds = ("spans",)
    contexts = ()
    portable = True
    reads_whole_texts = True
    uses_exact_matches = True

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.network = BoundaryNetwork(self.config.width)
        if self.config.width == TaggerConfig.width:
            self.load_state_dict(load_file(SHIPPED))

    def fit(self, lm: LM, examples: Examples) -> TaggerState:
        """Read the examples' words and fit the probes to them. The steps are numbered as in the package's docstring."""
        # 1. Cut the examples into windows of words.
        labelled = choose_windows(lm, list(labelled_windows(lm, examples)))
        parts = word_parts(examples)
        classes = 1 + max(span.label for spans in examples.spans for span in spans)
        example_spans = sum(len(each.spans) for each in labelled)

        # 2. Run the LM on the windows.
        latents = latents_of(lm, [each.window for each in labelled])

        # 3 and 4. Fit the probes, and calibrate. Training needs gradients through the probes, and no calibration.
        if self.training:
            return TaggerState(WordProbes.fit(labelled, latents, classes), example_spans, parts, Calibration())

        def solve(rows: list[int]) -> list[Tensor]:
            probes = WordProbes.fit(labelled, latents, classes)
            calibration = calibrate(SpanProposer(self.network, probes, example_spans), labelled, latents)
            return [tensor[None] for tensor in (torch.tensor(list(calibration)), *probes.tensors())]

        # The solution goes through the LM's cache, as its one row for this key, so that a save holds it.
        contents = [[each.window.pieces, each.window.context, each.spans] for each in labelled]
        key = [contents, classes, identity_of(self)]
        numbers, *tensors = (rows[0] for rows in lm.cached([key], solve, bare=True))
        return TaggerState(WordProbes.restore(labelled, tensors), example_spans, parts, Calibration(*numbers.tolist()))

    def forward(self, lm: LM, state: TaggerState, queries: Sequence[Query]) -> Tensor:
        """Return the tags' potentials [the words of all queries, 3]. For the spans themselves, call `extract`.

        Spans are no fixed set of candidates, so unlike other aggregators, the tagger has no logits for a query.
        """
        readings = self.readings(lm, state, ["\n".join(query.fields) for query in queries])
        return torch.cat([self.network(reading, state.example_spans) for reading in readings])

    def extract(self, lm: LM, state: TaggerState, texts: Sequence[str]) -> list[list[tuple[Span, float]]]:
        """Return each text's spans of characters in order, with their scores. A span's label is its class's index."""
        edges = [words(text, state.parts) for text in texts]
        rows_with_words = [row for row in range(len(texts)) if edges[row]]
        readings = self.readings(lm, state, [texts[row] for row in rows_with_words])
        proposer = SpanProposer(self.network, state.probes, state.example_spans)
        by_text = proposer.candidates(readings, state.calibration.class_scale)

        results: list[list[tuple[Span, float]]] = [[] for _ in texts]
        for row, candidates in zip(rows_with_words, by_text, strict=True):
            scores = {span: state.calibration.probability(log_odds) for span, log_odds in candidates.items()}
            for span in best_apart(scores, self.config.threshold):
                start, _ = edges[row][span.start]
                _, end = edges[row][span.end - 1]
                results[row].append((Span(start, end, span.label), scores[span]))
        return results

    def readings(self, lm: LM, state: TaggerState, texts: Sequence[str]) -> list[WordScores]:
        """Run the LM and the probes, and return a reading of each text. Each text must have a word."""
        by_text = [windows_of(text, words(text, state.parts), lm.window) for text in texts]
        all_windows = [window for windows in by_text for window in windows]
        of_windows = (
            reading for chunk in _in_chunks(all_windows) for reading in state.probes.read(chunk, latents_of(lm, chunk))
        )
        return [WordScores.join([next(of_windows) for _ in windows]) for windows in by_text]

    def log_likelihoods(
        self, lm: LM, state: TaggerState, texts: Sequence[str], spans: Sequence[Sequence[Span]]
    ) -> Tensor:
        """Return the log-probability [texts] of just these spans and their classes. An adapter is trained on it."""
        readings = self.readings(lm, state, texts)
        marked = [in_words(words(text, state.parts), own) for text, own in zip(texts, spans, strict=True)]
        potentials = [self.network(reading, state.example_spans).cpu() for reading in readings]
        tags = [tags_of(len(of_words), own) for of_words, own in zip(potentials, marked, strict=True)]
        of_boundaries = log_likelihoods(potentials, tags).unbind()

        results = []
        for total, reading, own in zip(of_boundaries, readings, marked, strict=True):
            known = [span for span in own if span.label is not None]
            if known:
                logits = CLASS_SCALE * state.probes.class_scores(reading, [span[:2] for span in known])
                total = total - cross_entropy(logits, torch.tensor([span.label for span in known]), reduction="sum")
            results.append(total)
        return torch.stack(results)

    @classmethod
    def untrained(cls, **options: Any) -> Self:
        tagger = cls(**options)
        tagger.network = BoundaryNetwork(tagger.config.width)
        return tagger


def _in_chunks(windows: Sequence[Window]) -> list[list[Window]]:
    """Group consecutive windows into chunks of about `WORDS_PER_CHUNK` words."""
    chunks: dict[int, list[Window]] = {}
    total_words = 0
    for window in windows:
        total_words += len(window)
        chunks.setdefault(total_words // WORDS_PER_CHUNK, []).append(window)
    return list(chunks.values())
