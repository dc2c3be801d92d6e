"""The class attributes by which an aggregator says which tasks it serves, and how it wants its texts."""

from typing import Literal

from batchicl.protocol import Context
from batchicl.task.spec import Kind


class Capabilities:
    """These are the defaults that `Aggregator` inherits. A subclass overrides only those that differ."""

    # What the aggregator serves.

    kinds: tuple[Kind, ...] = ("classification", "generation")
    """The aggregator serves these kinds of task."""
    contexts: tuple[Context, ...] = ("one_shot",)
    """The aggregator may run the LM in these contexts."""
    extras: tuple[str, ...] = ()
    """The aggregator takes these further arguments of a fit, out of `descriptions`, `off_topic` and `prior`. One that
    lists `off_topic` must override `assess`. One that lists `prior` applies `examples.prior` itself, and for all others
    the prior is added to their logits."""
    calibrated: bool = False
    """If true, the probabilities are good enough to estimate the classes' shares of unlabelled texts."""
    portable: bool = False
    """If true, the weights serve any LM. Otherwise saved weights are refused on another base model."""

    # What the aggregator is given.

    uses_encoder: bool = False
    """If true, a task of many classes or several fields gets the default sentence encoder."""
    prefers_plain_prompts: bool = False
    """If true, prompts do without a chat template, unless the caller asks for one."""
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
    """This prior applies when the caller of `fit` names none. None stands for equal shares."""
