"""Each text has a free answer."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from batchicl.task import structured
from batchicl.task.inputs import as_text, check_labels
from batchicl.task.kinds.base import EncodedLabels, TaskKind
from batchicl.task.options import TaskOptions
from batchicl.task.prior import Prior
from batchicl.task.spelling import composed


class Generation(TaskKind):
    """Each text has a string or a JSON object as its answer."""

    name, instruction, answer_title = "generation", "Give the answer for the text.", "Answer"
    aggregator, method, has_classes, max_held_out = "nearest", "generate", False, 100
    generates, pipeline = True, "text-generation"
    prompt_cost = 4  # decoding keeps each prompt's keys and values

    def recognises(self, labels: list[Any], options: TaskOptions) -> bool:
        return options.schema is not None or any(map(structured.is_object, labels)) or structured.are_records(labels)

    def checked_options(self, options: TaskOptions) -> TaskOptions:
        return options if options.schema is None else replace(options, schema=structured.as_schema(options.schema))

    def check_extras(self, given: Sequence[str], prior: Prior | None) -> None:
        if given:
            raise ValueError(f"{given[0]}= is for classification. Generation makes no use of it.")

    def encode(self, labels: list[Any], options: TaskOptions, new_classes: Collection[Any] | None) -> EncodedLabels:
        if not self.recognises(labels, options):
            return EncodedLabels(labels, written_answers(labels, None))
        objects = structured.as_objects(labels)
        is_list = structured.are_records(labels)
        schema = structured.settled(objects, structured.for_records(options.schema) if is_list else options.schema)
        labels = list(map(structured.as_answer, objects))
        if new_classes is not None:
            structured.check_enforceable([structured.written(label, schema) for label in objects], schema)
        return EncodedLabels(labels, written_answers(labels, schema), schema=schema)


def written_answers(labels: list[Any], schema: structured.Schema | None) -> list[str]:
    """As prompts show them."""
    if schema is not None:
        labels = [structured.written(value, schema) for value in structured.as_objects(labels)]
    check_labels(labels)
    return [composed(as_text(label)).strip() for label in labels]
