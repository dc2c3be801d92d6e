"""The contract between an aggregator and the language model (LM). It depends on torch alone.

An aggregator's `fit` is given an `LM` and the `Examples`, and its `forward` is given that `LM` and some `Query`s. It
calls `LM.run`, with a `Read` to record latents or a `Write` to replace them, and gets back an `Output`. A *latent* is a
vector of the LM's residual stream. The *cue* is the end of a prompt, at which the LM would start to write the answer.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from batchicl.utils.feature_cache import FeatureCache

Context = Literal["one_shot", "zero_shot", "parallel", "sequential"]
"""A context says how a query meets the examples:

- `one_shot`: after each example separately.
- `zero_shot`: after the instruction alone.
- `parallel`: attending to all the examples, which lie side by side and do not see each other.
- `sequential`: after all the examples in the order given, as in ordinary few-shot prompting.
"""
Score = bool | Literal["at_cue"]
"""A score setting says whether `LM.run` scores the candidates, and how."""
Site = Literal["block", "post_attention"]
"""A site is a point within a block: its output, or the point between its attention and its MLP."""


@dataclass(eq=False)
class Query:
    """A query is a text to answer. Most aggregators pass queries on to `LM.run` without looking inside."""

    fields: tuple[str, ...]
    """A text has one field or several, such as a question and a passage."""
    generated: tuple[int, ...] = ()
    """These tokens of the answer have been generated so far."""
    # Decoding sets these two, so that the n-th `run` of one step can continue the n-th `run` of the step before.
    decode_states: dict[Any, Any] | None = field(default=None, repr=False)
    runs_this_step: int = field(default=0, repr=False)
    shots: tuple[int, ...] | None = None
    """An aggregator may set these examples, which the `sequential` context then shows to this query alone."""
    room: int = 0
    """The query's prompt must leave this many tokens for the answer."""


@dataclass(frozen=True)
class Examples:
    """This holds all that a fit learns from. The labelled examples are in the order in which `LM.run` numbers them."""

    queries: Sequence[Query]
    """These are the examples' texts without their labels, so that an example can be read as a query is."""
    targets: Tensor
    """A target [examples] is the right candidate: a class index, or the first token of the answer. In a multi-label
    task, it is a number that stands for the set of labels."""
    weights: Tensor
    """A weight [examples] says how much an example counts. Unlike a copy, it cannot leak through leave-one-out."""
    text_ids: Tensor
    """These ids [examples] are equal for examples that have the same text."""
    ranks: Tensor
    """The ranks [examples] are a shuffle that depends on content alone. Choose subsets by them, never by position."""
    num_classes: int | None
    """The number of classes is None for generation."""
    class_queries: Sequence[Query] = ()
    """Each class has a query, whose text is the class's description, or else its wording."""
    unlabelled: Sequence[Query] = ()
    """These distinct unlabelled texts are as many as there is time to read once. Any prefix is a fair sample."""
    off_topic: Sequence[Query] = ()
    """No class fits these texts. They are sampled as the unlabelled ones are."""
    prior: Tensor | Literal["unlabelled"] | None = None
    """The prior holds the classes' shares [classes] of real texts. "unlabelled" asks for an estimate from the
    unlabelled texts, and None stands for equal shares."""
    label_sets: Tensor | None = None
    """In a multi-label task, this boolean mask [examples, classes] marks each example's labels."""
    answers: Sequence[str] = ()
    """These are the examples' answers, as prompts write them."""
    wordings: Sequence[str] = ()
    """These are the classes' names, as prompts write them."""
    unlabelled_summary: Mapping[str, Tensor] = field(default_factory=dict)
    """After loading, the result of `Aggregator.summarise_unlabelled` stands here in place of `unlabelled`."""
    spans: Sequence[tuple[Any, ...]] = ()
    """Each example's spans are (start, end, index of the class), in characters of its fields joined by line breaks."""
    class_ranks: Tensor | None = None
    """If three or more classes may be ordered, this gives each one's place [classes], from 0."""
    order_is_stated: bool = False
    """If false, `class_ranks` only says that the labels are numbers, which may be mere ids."""
    taught: Tensor | None = None
    """If a teacher gave some of the labels, this boolean mask [examples] marks them. Such labels may be wrong."""

    def __len__(self) -> int:
        return len(self.queries)


class Assessment(NamedTuple):
    """An assessment holds all that an aggregator can tell of some queries from one pass."""

    logits: Tensor
    """The logits [queries, classes] are those of `forward`."""
    scope: Tensor
    """The scope [queries] is the probability that any class fits the text."""
    similarity: Tensor
    """The similarity [queries, examples] says how like each example a query is."""
    points: Tensor | None = None
    """The points [queries, width] are the aggregator's own embedding, in which like texts lie close together. With
    several embeddings of a query, the shape is [queries, embeddings, width], and the last one stands most for the text
    itself."""


@dataclass(frozen=True)
class Read:
    """A read tells `LM.run` which latents to record."""

    layers: tuple[int, ...]
    """These blocks are read. They are counted from 0."""
    last_tokens: int = 1
    """This many of the prompt's final tokens are read."""
    site: Site = "block"
    """The site is a block's output, or the point between its attention and its MLP."""
    generated: bool = False
    """If true, every token that was generated so far is read too."""
    pooled: bool = False
    """If true, the tokens axis gets one more entry: the mean of the query's latents, each scaled to unit length."""
    fields: bool = False
    """If true, and with `pooled`, a text of several fields also gets such a mean for each field."""


@dataclass(frozen=True)
class Write:
    """A write tells `LM.run` to replace latents, from the prompt's final tokens onwards."""

    layers: tuple[int, ...]
    """These blocks are written to. They are counted from 0."""
    values: Tensor
    """The new latents are [queries, layers, tokens, hidden]. Tokens beyond `last_tokens` are the generated ones."""
    last_tokens: int = 1
    """This many of the prompt's final tokens are replaced."""
    site: Site = "block"
    """The site is a block's output, or the point between its attention and its MLP."""


@dataclass
class Output:
    """`LM.run` returns these results, in float32. In the `one_shot` context, an examples axis follows the queries'."""

    latents: Tensor
    """The latents are [queries, layers, tokens, hidden]. They are empty without a `Read`."""
    scores: Tensor
    """The scores [queries, candidates] are log-probabilities of whole labels, or of next tokens. They are empty unless
    they were asked for."""


class LM(Protocol):
    """This is a language model that is bound to one task and its examples. Most aggregators need only `run`."""

    # Running the model.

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
        """Run the queries through the model, differentiably if gradients are enabled.

        Args:
            queries: The texts to run.
            context: How a query meets the examples: "one_shot", "zero_shot", "parallel" or "sequential".
            examples: The indices of the examples to use. By default, all are used.
            exclude: A boolean mask [queries, examples]. In `one_shot`, the marked pairs are not run and come back as
                zeros. In `parallel`, a query does not see its marked examples.
            read: The latents to record. At each block, reading precedes writing.
            write: The latents to replace.
            score: Whether to score the candidates. If not, the pass stops at the last block that is read. "at_cue"
                runs no label tokens, and gives scores [queries, 2, classes] from the prediction at the cue: the
                log-probability of a label's first token, and the mean over all of its tokens.
        """

    def encode(self, context: Context, examples: Sequence[int] | None = None) -> None:
        """Cache these examples (by default, all) now, rather than in the first `run` that needs them."""

    def latents_at(self, texts: Sequence[str], places: Sequence[Sequence[int]], layers: tuple[int, ...]) -> Tensor:
        """Return the latents [all places, layers, hidden] at the last token of each character that `places` indexes.

        The texts are read bare, with no instruction or examples. Each must fit the window.
        """

    def embed(self, texts: Sequence[str]) -> Tensor:
        """Return the sentence encoder's unit embeddings [texts, width]. Without an encoder, the width is 0."""

    # The model's size and limits.

    @property
    def depth(self) -> int:
        """The model has this many blocks."""

    @property
    def device(self) -> torch.device:
        """Results are returned on this device."""

    @property
    def window(self) -> int:
        """One pass takes at most this many tokens."""

    def why_not(self, context: Context) -> str | None:
        """Return the reason that this model cannot run a context, or None if it can."""

    def example_length(self, example: int) -> int:
        """Return the number of tokens that an example adds to a prompt."""

    def fitting(self, examples: Sequence[int]) -> list[int]:
        """Return as many of the first examples as the `sequential` context has room for. It drops any others."""

    def pieces(self, query: Query) -> list[Query]:
        """Return the query if it fits the window, and otherwise consecutive parts of it that do."""

    # Talking to the user.

    @property
    def progress(self) -> bool:
        """If true, long work should show a progress bar."""

    def warn_once(self, message: str) -> None:
        """Warn, unless this model has given the same warning before."""

    # Reusing results across fits and saves.

    def cached(
        self, keys: Sequence[Any], compute: Callable[[list[int]], Sequence[Tensor]], bare: bool = False
    ) -> Sequence[Tensor]:
        """Return tensors with a row for each key. In `fit`, rows that an earlier fit or a save had are reused.

        `compute` is given the indices of the missing rows. A key is JSON data, and names all that its row depends on,
        apart from the LM and the task's wording. `bare` rows do not depend on that wording.
        """

    def example_key(self, example: int) -> Any:
        """Return JSON data that identifies an example in any fit, for use in the keys of `cached`."""

    @property
    def cache(self) -> FeatureCache | None:
        """`cached` uses this cache, if there is one."""

    def with_cache(self, cache: FeatureCache | None = None) -> "LM":
        """Return this LM with the given cache, or else with its present one or a new one.

        No save gets the rows that are computed through the result, so read unlabelled texts with it.
        """
