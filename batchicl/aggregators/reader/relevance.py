"""Selects passages by the LM's latents as well as by their words.

Two small networks judge, from signals that are measured against the examples' own and so mean the same for any LM and
task. `benchmarks/fit_relevance.py` trains them.
"""

import math
import statistics
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from batchicl.aggregators.probes import Scaler
from batchicl.aggregators.reader.features import Features, Featuriser, at_cue, over_text
from batchicl.aggregators.reader.head import Head
from batchicl.prediction.boilerplate import layout_features, relevance_weights, word_odds
from batchicl.prediction.passages import QUOTED, REFERENCE_EXAMPLES, PassageSelector
from batchicl.prediction.splitting import Split
from batchicl.protocol import LM
from batchicl.task.template import Fields
from batchicl.utils import ngrams
from batchicl.utils.feature_cache import FeatureCache

# A passage's likeness to these is one of its signals. They are read in the task's own prompt.
BOILERPLATE = (
    "Hi,",
    "Dear colleagues, good day to you.",
    "I trust this note finds you well.",
    "Thank you very much.",
    "Warm regards,",
    "Maria Gonzalez",
    "John Miller, Sales Manager, Acme Inc.",
    "Tel: 555-0134 | info@example.com",
    "Sent using the mail app on my tablet",
    "This communication is private and intended for the named recipient.",
    "If you got this by mistake, notify the sender and destroy all copies.",
    "Subscribe to our newsletter and visit our website for great deals!",
    "On Friday, 12 June, Support wrote:",
    "This message was generated automatically.",
    "Looking forward to hearing from you.",
    "Enjoy the rest of your day!",
)
# The log-odds from which a whole text is in doubt, so that its passages are read too. Lower would slow clean texts.
DOUBT = 0.5
# In a long text. Chosen on sentences of three tasks, each hidden among sentences from news articles.
NEAREST_WEIGHT, CUE_WEIGHT, MEAN_WEIGHT = 10.0, 3.0, 6.0
# The log of the length in characters of a usual example and of a usual passage, which centre the networks' inputs.
EXAMPLE_LOG_LENGTH, PASSAGE_LOG_LENGTH = 4.5, 3.5


class Signals(NamedTuple):
    """How texts compare with the examples. Each is [texts]."""

    nearest_cosine: Tensor
    cue_distance: Tensor
    mean_distance: Tensor
    boilerplate_cosine: Tensor
    character_cosine: Tensor
    known_word_share: Tensor
    log_length: Tensor


class LatentPassageSelector(PassageSelector):
    """What it needs beyond the examples costs passes, so that is made only once a text has several passages."""

    def __init__(self, lm: LM, featuriser: Featuriser, head: Head, examples: Features) -> None:
        super().__init__(examples.texts)
        self._lm = lm
        self._featuriser = featuriser
        self._head = head
        self._features = examples

    @torch.no_grad()
    def doubted(self, splits: Sequence[Split], cache: FeatureCache) -> list[bool]:
        _ = self._baseline  # before any query, so that its batch is always the same
        if wholes := [split.text for split in splits if not split.is_long]:
            self.read(wholes, cache)  # in one batch: most of them are the parts that decide
        judged = [split for split in splits if len(split) > 1 and not split.is_long]
        doubts = iter(network("whole", self.whole_inputs(judged, cache))[:, 0].tolist() if judged else ())
        return [len(split) > 1 and (split.is_long or next(doubts) > DOUBT) for split in splits]

    @torch.no_grad()
    def potentials(self, splits: Sequence[Split], cache: FeatureCache) -> list[np.ndarray]:
        return [network("passage", inputs).numpy() for inputs in self.passage_inputs(splits, cache)]

    @torch.no_grad()
    def typicality(self, passages: Sequence[Fields], cache: FeatureCache) -> np.ndarray:
        features = self.read(passages, cache)
        probes = self._head.probes
        nearest = (probes.points(features) @ self._points.T).amax(1)
        cue, mean = _log_distances(probes.standardised(features).square().mean(-1).add(1e-6))
        return (NEAREST_WEIGHT * nearest - CUE_WEIGHT * cue - MEAN_WEIGHT * mean).cpu().numpy()

    def read(self, texts: Sequence[Fields], cache: FeatureCache | None = None) -> Features:
        return self._featuriser.of_texts(self._lm.with_cache(cache), texts)

    def whole_inputs(self, splits: Sequence[Split], cache: FeatureCache) -> Tensor:
        """[texts, inputs] on the CPU, for the network that tells whether a text has anything beside the point."""
        usual_lines = statistics.median_high(text.count("\n") + 1 for text in self._examples)
        rows = []
        for split in splits:
            odds = word_odds(split)
            lines = "\n".join(split.text).count("\n") + 1
            shape = (
                math.log(len(split) - len(split.guessed)),
                bool(split.guessed),
                max(math.log(lines / usual_lines), 0),
            )
            rows.append([*shape, odds.min(), min(odds[0], odds[-1]), odds.max()])
        signals = self._baseline(self._signals(self.read([split.text for split in splits], cache)))
        return torch.cat([signals.cpu(), torch.tensor(rows, dtype=torch.float32)], 1)

    def passage_inputs(self, splits: Sequence[Split], cache: FeatureCache) -> list[Tensor]:
        """For each text [passages that are read alone, inputs] on the CPU, for the network that judges those."""
        passages = self.read([split[at] for split in splits for at in split.read_alone], cache)
        logits = self._head.logits(passages)
        lead = (logits.amax(1) - logits.mean(1)).log1p() - math.log(math.log(logits.shape[1] + 1))
        of_all = torch.cat([self._baseline(self._signals(passages)), lead[:, None]], 1).cpu()
        example_length = float(Signals(*self._baseline.centre).log_length) - EXAMPLE_LOG_LENGTH
        inputs = []
        for split, signals in zip(splits, of_all.split([len(split.read_alone) for split in splits]), strict=True):
            layout = torch.from_numpy(layout_features(split))
            is_quoted, log_length = layout[:, 0], layout[:, -1]
            odds = torch.from_numpy(word_odds(split)).float()
            share = log_length.softmax(0)
            of_text = torch.tensor([example_length, odds.max(), (odds - QUOTED * is_quoted).max()]).expand(
                len(odds), -1
            )
            others = torch.column_stack([share, log_length - PASSAGE_LOG_LENGTH, of_text[:, 0], odds, of_text[:, 1:]])
            boilerplate = torch.stack([odds, Signals(*signals.T[:-1]).boilerplate_cosine], 1)
            neighbours = [pad(boilerplate[:-1], (0, 0, 1, 0)), pad(boilerplate[1:], (0, 0, 0, 1))]
            inputs.append(torch.cat([signals, signals - share @ signals, layout[:, :-1], others, *neighbours], 1))
        return inputs

    @cached_property
    def _points(self) -> Tensor:
        return self._head.probes.points(self._features[:REFERENCE_EXAMPLES])

    @cached_property
    def _boilerplate(self) -> Tensor:
        fields = len(self._features.texts[0])
        return self._head.probes.points(self.read([(text,) * fields for text in BOILERPLATE]))

    @cached_property
    def _characters(self) -> ngrams.TfidfIndex:
        return ngrams.TfidfIndex(self._features.texts[:REFERENCE_EXAMPLES], ngrams.characters)

    @cached_property
    def _baseline(self) -> Scaler:
        """Centres the signals on the examples'. Only the length is scaled too."""
        signals = self._signals(self._features[:REFERENCE_EXAMPLES], are_examples=True)
        scale = torch.ones_like(signals[0])
        scale[-1] = 1 / (signals[:, -1].std(correction=0) + 0.2)
        return Scaler(signals.mean(0), scale)

    def _signals(self, texts: Features, are_examples: bool = False) -> Tensor:
        """[texts, signals]"""
        points = self._head.probes.points(texts)
        count = len(self._points)
        cosines = torch.stack([points @ self._points.T, points.new_tensor(self._characters.cosines(texts.texts))])
        distances = self._head.probes.standardised(texts).square().mean(-1).add(1e-6)
        if are_examples:
            cosines.diagonal(dim1=1, dim2=2).fill_(-1)
            distances = distances * (count + 1) / max(count - 1, 1)  # they drew the centre towards themselves
        lexical = []
        for text in map("\n".join, texts.texts):
            known = [self.word_counts[word] > are_examples for word in ngrams.words_of(text)]
            lexical.append([sum(known) / (len(known) + 1), math.log(len(text) + 5)])
        signals = Signals(
            cosines[0].topk(min(2, max(count - 1, 1))).values.mean(1),
            *_log_distances(distances),
            (points @ self._boilerplate.T).topk(2).values.mean(1),
            cosines[1].amax(1),
            *points.new_tensor(lexical).T,
        )
        return torch.stack(signals, 1)


def network(name: str, inputs: Tensor) -> Tensor:
    """The one named "whole" gives the log-odds [texts, 1] of passages beside the point; "passage" gives potentials."""
    weights = {key: torch.from_numpy(value) for key, value in relevance_weights().items()}
    hidden = linear(inputs.asinh(), weights[f"{name}.0.weight"], weights[f"{name}.0.bias"]).tanh()
    return linear(hidden, weights[f"{name}.2.weight"], weights[f"{name}.2.bias"])


def _log_distances(distances: Tensor) -> tuple[Tensor, Tensor]:
    """From [texts, states]: at the cue, and averaged over the text."""
    return distances[:, at_cue(5, 6, 7, 8)].mean(1).log(), distances[:, over_text(2, 3, 4, 5, 6)].mean(1).log()
