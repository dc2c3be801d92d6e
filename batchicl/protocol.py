"""What an aggregator sees of the language model and of the examples. Depends on torch alone."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from batchicl.utils.feature_cache import FeatureCache

Context = Literal["one_shot", "zero_shot", "parallel", "sequential"]
"""How a query meets the examples: after each one separately, after the instruction alone, attending to all of them
side by side, or after all of them in the order given, as in ordinary few-shot prompting."""
Score = bool | Literal["at_cue"]
Site = Literal["block", "post_attention"]


@dataclass(eq=False)
class Query:
    """A text to answer. Aggregators pass queries on to `LM.run` without looking inside."""

    fields: tuple[str, ...]
    generated: tuple[int, ...] = ()
    # Set while decoding, so that the n-th `run` of one step can continue the n-th `run` of the step before.
    decode_states: dict[Any, Any] | None = field(default=None, repr=False)
    runs_this_step: int = field(default=0, repr=False)
    shots: tuple[int, ...] | None = None
    """An aggregator may set these examples, which the `sequential` context then shows to this query alone."""
    room: int = 0
    """How many tokens its prompt must leave for the answer."""


@dataclass(frozen=True)
class Examples:
    """The labelled examples, in the order in which `LM.run` numbers them."""

    queries: Sequence[Query]
    """Each example's text without its label, for leave-one-out."""
    targets: Tensor
    """[examples] The right candidate: a class index, or the first token of the answer. Or a number for a label set."""
    weights: Tensor
    """[examples] How much each example counts. A copy would leak through leave-one-out; a weight does not."""
    text_ids: Tensor
    """[examples] Equal for examples that have the same text."""
    ranks: Tensor
    """[examples] A shuffle that depends on content alone. Choose subsets by it, never by position."""
    num_classes: int | None
    """None for generation."""
    class_queries: Sequence[Query] = ()
    """Each class's description, or else its wording, as if it were a text."""
    unlabelled: Sequence[Query] = ()
    """Distinct texts of real traffic, as many as there is time to read once. Any prefix is a fair sample."""
    off_topic: Sequence[Query] = ()
    """Likewise, texts that no class fits."""
    prior: Tensor | Literal["unlabelled"] | None = None
    """[classes] Their shares of real traffic; or where to estimate those. None is equal shares."""
    label_sets: Tensor | None = None
    """[examples, classes] Boolean, where a text may have several labels."""
    answers: Sequence[str] = ()
    """Each example's, as written in prompts."""
    wordings: Sequence[str] = ()
    """Each class's."""
    unlabelled_summary: Mapping[str, Tensor] = field(default_factory=dict)
    """In place of `unlabelled` after loading: what `Aggregator.summarise_unlabelled` gave."""
    spans: Sequence[tuple[Any, ...]] = ()
    """For each example, its spans as (start, end, index of the class), in characters of its fields joined by lines."""
    class_ranks: Tensor | None = None
    """[classes] Each one's place, from 0, where there are three or more and they may be ordered."""
    order_is_stated: bool = False
    """If not, `class_ranks` only says that the labels are numbers, which may be ids."""

    def __len__(self) -> int:
        return len(self.queries)


class Assessment(NamedTuple):
    """All that an aggregator tells of some queries, from one pass."""

    logits: Tensor  # [queries, classes]
    scope: Tensor
    """[queries] The probability that any class fits."""
    similarity: Tensor
    """[queries, examples]"""
    points: Tensor | None = None
    """[queries, width] The aggregator's own embedding of each query, in which like texts lie close together. With
    several embeddings of a query, it is [queries, embeddings, width], and the last stands most for the text itself."""


@dataclass(frozen=True)
class Read:
    """Which states of the residual stream to record."""

    layers: tuple[int, ...]
    last_tokens: int = 1
    """How many of the prompt's final tokens."""
    site: Site = "block"
    generated: bool = False
    """Also record every token generated so far."""
    pooled: bool = False
    """Append one more entry to the tokens axis: the mean of the query's states, each scaled to unit length."""
    fields: bool = False
    """With `pooled`, and for a text of several fields, append such a mean for each field too."""


@dataclass(frozen=True)
class Write:
    """States that replace the residual stream, from the prompt's `last_tokens` final tokens onwards."""

    layers: tuple[int, ...]
    values: Tensor
    """[queries, layers, tokens, hidden] Tokens beyond `last_tokens` are the generated ones."""
    last_tokens: int = 1
    site: Site = "block"


@dataclass
class Output:
    """Results in float32. In the `one_shot` context an examples axis follows the queries axis."""

    latents: Tensor
    """[queries, layers, tokens, hidden] Empty without a `Read`."""
    scores: Tensor
    """[queries, candidates] Log-probabilities of whole labels, or of next tokens. Empty unless asked for."""


class LM(Protocol):
    """A language model bound to one task and its examples."""

    @property
    def depth(self) -> int:
        """The number of blocks."""

    @property
    def device(self) -> torch.device:
        """Where results are returned."""

    @property
    def progress(self) -> bool:
        """Whether long work shows a bar."""

    @property
    def window(self) -> int:
        """The most tokens in one pass."""

    def latents_at(self, texts: Sequence[str], places: Sequence[Sequence[int]], layers: tuple[int, ...]) -> Tensor:
        """[all places, layers, hidden] At the last token of each character whose index is in a text's `places`.

        The texts are read bare, with no instruction or examples. Each must fit the window.
        """

    def why_not(self, context: Context) -> str | None:
        """The reason that this model cannot run a context, if there is one."""

    def warn_once(self, message: str) -> None:
        """Warn, unless this model has given the same warning before."""

    def example_length(self, example: int) -> int:
        """The tokens that an example adds to a prompt."""

    def fitting(self, examples: Sequence[int]) -> list[int]:
        """As many of the first examples as the `sequential` context has room for. It drops any others."""

    def pieces(self, query: Query) -> list[Query]:
        """The query if it fits the window, and otherwise consecutive parts of it that do."""

    def embed(self, texts: Sequence[str]) -> Tensor:
        """[texts, width] The sentence encoder's embeddings, of unit length. Without an encoder, the width is 0."""

    def example_key(self, example: int) -> Any:
        """JSON data that is the same for an example in any fit."""

    def cached(
        self, keys: Sequence[Any], compute: Callable[[list[int]], Sequence[Tensor]], bare: bool = False
    ) -> Sequence[Tensor]:
        """Tensors with a row for each key. In `fit`, rows that an earlier fit or a save had are not computed again.

        `compute` gets the numbers of the others. A key is JSON data, and names all that its row depends on, apart
        from the LM and the task's wording. `bare` rows do not depend on that wording.
        """

    @property
    def cache(self) -> FeatureCache | None:
        """The cache that `cached` uses, if there is one."""

    def with_cache(self, cache: FeatureCache | None = None) -> "LM":
        """Return this LM with the given cache, or else with its present one or a new one.

        No save gets the rows that are computed through the result, so read unlabelled texts with it.
        """

    def encode(self, context: Context, examples: Sequence[int] | None = None) -> None:
        """Cache these examples (default: all) now, rather than in the first `run` that needs them."""

    def run(
        self,
        queries: Sequence[Query],
        *,
        context: Context,
        examples: Sequence[int] | None = None,
        exclude: Tensor | None = None,
        read: Read | None = None,
        write: Write | None = None,
        score: Score = False,
    ) -> Output:
        """Run the queries, differentiably if gradients are enabled.

        At each block, reading precedes writing. Without `score`, the pass stops at the last block read.
        `examples` narrows the examples in use. `exclude` is boolean [queries, examples]: in `one_shot` those
        pairs are not run and come back as zeros, and in `parallel` the query does not see those examples.
        `score="at_cue"` runs no label tokens. Its scores are [queries, 2, classes], both from the prediction at the
        cue: the log-probability of a label's first token, and the mean over all of its tokens.
        """
