"""What is settled before a fit: the LM's prompts and encoder, the class prior, and the identity of the result."""

from collections.abc import Container
from dataclasses import replace
from typing import Any

from batchicl.aggregators.base import Aggregator, identity_of
from batchicl.options import MULTILINGUAL_ENCODER, MULTILINGUAL_SHARE, takes_default_encoder
from batchicl.task.prior import Prior
from batchicl.task.task import Task
from batchicl.task.template import Fields
from batchicl.utils.hashing import package_digest
from batchicl.wrappers.binding import BoundTask
from batchicl.wrappers.engine import Engine


def bind(engine: Engine, aggregator: Aggregator, task: Task, accepted: Container[Fields] = ()) -> BoundTask:
    """Word and tokenise the task's examples for this aggregator. No example runs through the LM yet.

    An example that is too long is refused, unless it is among those that an earlier fit or a save has `accepted`.
    """
    support = task.as_support(without_shared=aggregator.uses_passages)
    support = replace(support, prior=default_prior(task, aggregator))
    accepted_rows = {row for row, text in enumerate(task.texts) if text in accepted}
    return BoundTask(choose_engine(engine, aggregator, task), support, aggregator.reads_whole_texts, accepted_rows)


def choose_engine(engine: Engine, aggregator: Aggregator, task: Task) -> Engine:
    """Return the engine with the prompts, precision and encoder that suit the aggregator and the task."""
    if aggregator.tolerates_int8:
        engine = engine.in_int8_if_offered
    if aggregator.prefers_plain_prompts:
        engine = engine.with_plain_prompts
    if not aggregator.uses_encoder:
        return engine
    if engine.default_encoder and task.foreign_share >= MULTILINGUAL_SHARE:
        engine = engine.for_other_languages
    if engine.is_multilingual or takes_default_encoder(len(task.classes), len(task.template.fields)):
        engine = engine.with_default_encoder
    shown = task.as_shown
    if engine.encoder and not engine.encoder.can_read([shown.texts[at] for at in shown.content_order()]):
        engine.warn_once(
            f"The encoder {engine.encoder.origin} is not used, since it does not know the examples' script. For "
            f"a better in_scope, pass encoder={MULTILINGUAL_ENCODER!r} (--encoder)."
        )
        return engine.without_encoder
    return engine


def identify(engine: Engine, aggregator: Aggregator, task: Task) -> dict[str, Any]:
    """Return all that the answers depend on. Thresholds, cached answers and jobs hold only while it stays the same."""
    of_task = replace(task, prior=default_prior(task, aggregator)).identity()
    of_code = {"the aggregator": identity_of(aggregator), "the version of batchicl": package_digest()}
    return choose_engine(engine, aggregator, task).identity() | of_task | of_code


def default_prior(task: Task, aggregator: Aggregator) -> Prior | None:
    """Return the task's own prior, or else the aggregator's.

    Shares are never estimated unasked: that buys accuracy with the recall of rare classes, and next month's differ.
    """
    takes_prior = task.kind.single_label and (aggregator.calibrated or "prior" in aggregator.extras)
    if task.prior is not None or not takes_prior:
        return task.prior
    return aggregator.prior or "balanced"
