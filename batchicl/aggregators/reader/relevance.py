"""The reader's passage selector, which tells a text's message from its boilerplate, by latents as well as by words.

Take "Hi team, / My card was declined. / Regards, Ana". Each line or sentence is a *passage*. The *message* is the one
run of passages that should decide the class. The rest is *boilerplate*: greetings, signatures, footers and quoted mail.
`PassageSelector.select` (`prediction/passages.py`) finds the message, through three methods that are overridden here:

1. `doubted` says whether a text may have boilerplate, by the small network "whole". A text that is not in doubt is
   classified whole, which saves running the LM on each of its passages.
2. `potentials` scores the passages of a doubted text, by the small network "passage". A passage's *potentials* are
   three unnormalised log-scores: for being within the message, for starting it, and for ending it. From those, the
   caller's `log_within` gives each passage's log-probability of being in the message, and the likely run is kept.
3. `typicality` says how much a part resembles the examples. It weighs the parts of a text that has no single short
   message, because it is long or has headings.

A `Split` is a text with its passages. The code below uses three of its attributes:

- `is_long` says that the text is far longer than the examples.
- `read_alone` lists the passages that the LM reads one by one: all those of a long text, and otherwise those near
  either end. The others always count as message.
- `guessed` holds the passages with a *guessed start*: they begin within a sentence, where a full stop may be missing.

The networks' inputs are measured against the examples' own, and so mean the same for any LM and task.
`benchmarks/fit_relevance.py` trains both. The shipped weights depend on the order of the fields of `Signals`,
`WholeInputs` and `PassageInputs`.
"""

import math
import statistics
from collections.abc import Sequence
from functools import cached_property
from typing import Literal, NamedTuple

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

# A passage's likeness to these stock phrases is one of its signals. They are read in the task's own prompt.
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
# A text is doubted if the "whole" network's log-odds exceed this threshold. A lower one would slow clean texts.
DOUBT = 0.5

# `typicality` is a sum with three weights. They were chosen on sentences of three tasks, each hidden among sentences
# from news articles.
# A passage gains this many nats for each unit of its cosine with the nearest example.
NEAREST_WEIGHT = 10.0
# A passage loses this many nats for each unit of `Signals.cue_distance`.
CUE_WEIGHT = 3.0
# A passage loses this many nats for each unit of `Signals.mean_distance`.
MEAN_WEIGHT = 6.0

# The remaining constants shape the networks' inputs. They are rough choices, which the shipped weights depend on.
# The two distances from the examples' centre are measured on these states.
CUE_STATES = at_cue(5, 6, 7, 8)
MEAN_STATES = over_text(2, 3, 4, 5, 6)
# A usual example has this log length, in characters.
EXAMPLE_LOG_LENGTH = 4.5
# A usual passage has this log length.
PASSAGE_LOG_LENGTH = 3.5
# A length gains this many characters before its logarithm is taken, so that the shortest texts are no outliers.
LENGTH_OFFSET = 5
# A floor is added to the spread of the examples' log lengths, in case they are all about equally long.
MIN_LENGTH_SPREAD = 0.2


class Signals(NamedTuple):
    """The signals say how some texts or passages compare with the examples. Each is [texts]."""

    nearest_cosine: Tensor  # of the latents, with the two nearest examples
    cue_distance: Tensor  # the log squared distance from the examples' centre, at the cue
    mean_distance: Tensor  # the same, for the states that are averaged over the text
    boilerplate_cosine: Tensor  # of the latents, with the two nearest stock phrases
    character_cosine: Tensor  # of the character n-grams, with the nearest example
    known_word_share: Tensor  # the share of the words that some example has
    log_length: Tensor


class WholeInputs(NamedTuple):
    """The "whole" network sees these inputs for one text, after that text's `Signals`.

    A passage's word odds are the log-odds, by its words alone, that it is no boilerplate.
    """

    log_passages: float  # not counting the passages whose start was guessed
    has_guessed_start: bool  # whether a passage begins where a full stop may have been left out
    log_extra_lines: float  # the log of its lines over a usual example's, but at least 0
    lowest_word_odds: float
    lowest_word_odds_at_ends: float  # of the first and the last passage
    highest_word_odds: float


class PassageInputs(NamedTuple):
    """The "passage" network sees these inputs for the passages of one text. Each is [passages] or [passages, n]."""

    signals: Tensor  # [passages, 8] the `Signals`, and then how far the passage favours one class
    signals_against_text: Tensor  # [passages, 8] those less their mean over the text, weighted by length
    layout: Tensor  # [passages, 11] the `layout_features` but for the last, which is the log length
    length_share: Tensor  # of the text
    log_length: Tensor  # less that of a usual passage
    example_log_length: Tensor  # of this task's examples, less that of a usual example; equal for all passages
    word_odds: Tensor
    highest_word_odds: Tensor  # in the text; equal for all passages
    highest_unquoted_word_odds: Tensor  # the same, after passages of quoted mail lose `QUOTED` nats
    previous: Tensor  # [passages, 2] the word odds and the boilerplate cosine of the passage before, or zeros
    following: Tensor  # [passages, 2] the same, of the passage after


class LatentPassageSelector(PassageSelector):
    """The selector judges passages with the two networks.

    Reading the stock phrases costs passes of the LM, so nothing is prepared until a text has several passages.
    """

    def __init__(self, lm: LM, featuriser: Featuriser, head: Head, examples: Features) -> None:
        super().__init__(examples.texts)
        self._lm = lm
        self._featuriser = featuriser
        self._head = head
        self._features = examples

    @torch.no_grad()
    def doubted(self, splits: Sequence[Split], cache: FeatureCache) -> list[bool]:
        """Return whether each text may have boilerplate, in which case its passages are read too."""
        _ = self._baseline  # this reads the stock phrases before any query, so that their batch is always the same
        short_texts = [split.text for split in splits if not split.is_long]
        if short_texts:
            self.read(short_texts, cache)  # in one batch, since most of them will be the parts that decide

        # A long text of several passages is always in doubt, and the network judges the short ones.
        in_doubt = [len(split) > 1 for split in splits]
        judged = [row for row, split in enumerate(splits) if len(split) > 1 and not split.is_long]
        if judged:
            inputs = self.whole_inputs([splits[row] for row in judged], cache)
            for row, log_odds in zip(judged, run_network("whole", inputs)[:, 0].tolist(), strict=True):
                in_doubt[row] = log_odds > DOUBT
        return in_doubt

    @torch.no_grad()
    def potentials(self, splits: Sequence[Split], cache: FeatureCache) -> list[np.ndarray]:
        """Return each text's log-scores [passages read alone, 3] for within, first in and last in the message."""
        return [run_network("passage", inputs).numpy() for inputs in self.passage_inputs(splits, cache)]

    @torch.no_grad()
    def typicality(self, passages: Sequence[Fields], cache: FeatureCache) -> np.ndarray:
        """Return a log-weight [passages] that is high near an example, and low far from the examples' centre."""
        features = self.read(passages, cache)
        nearest = (self._head.probes.points(features) @ self._example_points.T).amax(1)
        cue_distance, mean_distance = _log_distances(self._squared_distances(features))
        return (NEAREST_WEIGHT * nearest - CUE_WEIGHT * cue_distance - MEAN_WEIGHT * mean_distance).cpu().numpy()

    def read(self, texts: Sequence[Fields], cache: FeatureCache | None = None) -> Features:
        """Return the features of some texts or passages, through a cache that no save gets."""
        return self._featuriser.of_texts(self._lm.with_cache(cache), texts)

    def whole_inputs(self, splits: Sequence[Split], cache: FeatureCache) -> Tensor:
        """Return the "whole" network's inputs [texts, inputs], on the CPU."""
        usual_lines = statistics.median_high(text.count("\n") + 1 for text in self._examples)
        rows = [_whole_inputs(split, usual_lines) for split in splits]
        features = self.read([split.text for split in splits], cache)
        signals = self._baseline(self._signals(features))
        return torch.cat([signals.cpu(), torch.tensor(rows, dtype=torch.float32)], 1)

    def passage_inputs(self, splits: Sequence[Split], cache: FeatureCache) -> list[Tensor]:
        """Return the "passage" network's inputs for each text, as [passages that are read alone, inputs] on the CPU."""
        passages = self.read([split[at] for split in splits for at in split.read_alone], cache)
        class_lead = _class_lead(self._head.logits(passages))
        signals = torch.column_stack([self._baseline(self._signals(passages)), class_lead]).cpu()
        by_text = signals.split([len(split.read_alone) for split in splits])
        example_log_length = float(Signals(*self._baseline.centre).log_length)
        return [
            torch.column_stack(_passage_inputs(split, own, example_log_length))
            for split, own in zip(splits, by_text, strict=True)
        ]

    @cached_property
    def _example_points(self) -> Tensor:
        return self._head.probes.points(self._features[:REFERENCE_EXAMPLES])

    @cached_property
    def _boilerplate_points(self) -> Tensor:
        fields = len(self._features.texts[0])
        return self._head.probes.points(self.read([(text,) * fields for text in BOILERPLATE]))

    @cached_property
    def _example_characters(self) -> ngrams.TfidfIndex:
        return ngrams.TfidfIndex(self._features.texts[:REFERENCE_EXAMPLES], ngrams.characters)

    @cached_property
    def _baseline(self) -> Scaler:
        """The baseline centres the signals on the examples' own. It scales only the last, which is the log length."""
        signals = self._signals(self._features[:REFERENCE_EXAMPLES], are_examples=True)
        scale = torch.ones_like(signals[0])
        scale[-1] = 1 / (signals[:, -1].std(correction=0) + MIN_LENGTH_SPREAD)
        return Scaler(signals.mean(0), scale)

    def _signals(self, texts: Features, are_examples: bool = False) -> Tensor:
        """Return the `Signals` as [texts, signals]. Examples are measured as if each were left out."""
        points = self._head.probes.points(texts)
        latent_cosines = points @ self._example_points.T  # [texts, examples]
        character_cosines = points.new_tensor(self._example_characters.cosines(texts.texts))
        distances = self._squared_distances(texts)
        examples = len(self._example_points)
        other_examples = max(examples - 1, 1)
        if are_examples:
            # An example must not match itself, and it drew the centre towards itself.
            latent_cosines.diagonal().fill_(-1)
            character_cosines.diagonal().fill_(-1)
            distances = distances * (examples + 1) / other_examples
        cue_distance, mean_distance = _log_distances(distances)

        joined = ["\n".join(text) for text in texts.texts]
        signals = Signals(
            nearest_cosine=latent_cosines.topk(min(2, other_examples)).values.mean(1),
            cue_distance=cue_distance,
            mean_distance=mean_distance,
            boilerplate_cosine=(points @ self._boilerplate_points.T).topk(2).values.mean(1),
            character_cosine=character_cosines.amax(1),
            known_word_share=points.new_tensor([self._known_word_share(text, are_examples) for text in joined]),
            log_length=points.new_tensor([math.log(len(text) + LENGTH_OFFSET) for text in joined]),
        )
        return torch.stack(signals, 1)

    def _known_word_share(self, text: str, is_example: bool) -> float:
        own_count = 1 if is_example else 0
        is_known = [self.word_counts[word] > own_count for word in ngrams.words_of(text)]
        return sum(is_known) / (len(is_known) + 1)

    def _squared_distances(self, texts: Features) -> Tensor:
        """Return each state's mean squared distance from the examples' centre, as [texts, states]."""
        return self._head.probes.standardised(texts).square().mean(-1).add(1e-6)


def run_network(name: Literal["whole", "passage"], inputs: Tensor) -> Tensor:
    """Run one of the two networks, each of which has one hidden layer.

    "whole" gives the log-odds [texts, 1] that a text has boilerplate. "passage" gives the potentials
    [passages, 3] that `log_within` takes.
    """
    weights = {key: torch.from_numpy(value) for key, value in relevance_weights().items()}
    hidden = linear(inputs.asinh(), weights[f"{name}.0.weight"], weights[f"{name}.0.bias"]).tanh()
    return linear(hidden, weights[f"{name}.2.weight"], weights[f"{name}.2.bias"])


def _whole_inputs(split: Split, usual_lines: int) -> WholeInputs:
    odds = word_odds(split)
    lines = "\n".join(split.text).count("\n") + 1
    return WholeInputs(
        log_passages=math.log(len(split) - len(split.guessed)),
        has_guessed_start=bool(split.guessed),
        log_extra_lines=max(math.log(lines / usual_lines), 0),
        lowest_word_odds=odds.min(),
        lowest_word_odds_at_ends=min(odds[0], odds[-1]),
        highest_word_odds=odds.max(),
    )


def _passage_inputs(split: Split, signals: Tensor, example_log_length: float) -> PassageInputs:
    layout = torch.from_numpy(layout_features(split))
    is_quoted = layout[:, 0]
    log_length = layout[:, -1]
    length_share = log_length.softmax(0)
    odds = torch.from_numpy(word_odds(split)).float()
    boilerplate_cosine = signals[:, Signals._fields.index("boilerplate_cosine")]
    for_neighbours = torch.stack([odds, boilerplate_cosine], 1)
    return PassageInputs(
        signals=signals,
        signals_against_text=signals - length_share @ signals,
        layout=layout[:, :-1],
        length_share=length_share,
        log_length=log_length - PASSAGE_LOG_LENGTH,
        example_log_length=torch.full_like(odds, example_log_length - EXAMPLE_LOG_LENGTH),
        word_odds=odds,
        highest_word_odds=odds.max().expand_as(odds),
        highest_unquoted_word_odds=(odds - QUOTED * is_quoted).max().expand_as(odds),
        previous=pad(for_neighbours[:-1], (0, 0, 1, 0)),
        following=pad(for_neighbours[1:], (0, 0, 0, 1)),
    )


def _class_lead(logits: Tensor) -> Tensor:
    """Return the log of how far each text's best class leads the mean, less what grows with the number of classes."""
    lead = logits.amax(1) - logits.mean(1)
    return lead.log1p() - math.log(math.log(logits.shape[1] + 1))


def _log_distances(distances: Tensor) -> tuple[Tensor, Tensor]:
    """Reduce squared distances [texts, states] to a logarithm [texts] at the cue, and one over the text."""
    return distances[:, CUE_STATES].mean(1).log(), distances[:, MEAN_STATES].mean(1).log()
