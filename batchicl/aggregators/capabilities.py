"""The class attributes by which an aggregator says which tasks it serves, and how it wants its texts."""

from typing import Literal

from batchicl.protocol import Context
from batchicl.task.spec import Kind


class Capabilities:
    """`Aggregator` inherits these defaults. A subclass overrides only those that differ."""

    # What the aggregator serves.

    kinds: tuple[Kind, ...] = ("classification", "generation")
    """The aggregator serves these kinds of task."""
    contexts: tuple[Context, ...] = ("one_shot",)
    """The aggregator declares that it runs the LM in these contexts, but `LM.run` does not enforce that. If `one_shot`
    is listed, batches are sized for a pass per example. With a `context` option, each also gives a `name:context`."""
    extras: tuple[str, ...] = ()
    """The extras are the optional arguments of a model's `fit` that the aggregator handles. It may list `descriptions`,
    `off_topic` and `prior`. The first two are refused unless listed, and listing `off_topic` requires overriding
    `assess`. Listing `prior` means that it applies `examples.prior` itself, so no log prior is added to its logits."""
    calibrated: bool = False
    """If true, the probabilities are good enough to estimate the classes' shares of unlabelled texts."""
    portable: bool = False
    """If true, the weights serve any LM. Otherwise saved weights are refused on another base model."""

    # What the aggregator is given.

    uses_encoder: bool = False
    """If true, a task of 8 or more classes, or of several fields, also gets a sentence encoder for `LM.embed`. The
    default is all-MiniLM-L6-v2, and `batchicl.options` names a multilingual one."""
    prefers_plain_prompts: bool = False
    """If true, prompts do without a chat template, unless the caller asks for one."""
    tolerates_int8: bool = False
    """If true, the LM runs in int8 where that is quicker, unless the caller names a dtype."""
    reads_whole_texts: bool = False
    """If true, the aggregator is also given texts that are longer than the LM's window, and runs them by `LM.pieces`.
    Otherwise such texts get no answer."""
    uses_passages: bool = False
    """If true, the aggregator is given only the passages of a text that bear on the task."""

    # What the predictor does around the aggregator.

    uses_exact_matches: bool = False
    """If true, a text that equals an example gets that example's label."""
    copies_fields: bool = True
    """If true, a field of JSON answers that the examples copy from their texts is also copied from a query's text."""
    prior: Literal["examples"] | None = None
    """The default prior is the classes' shares among the examples, or with None, equal shares."""
