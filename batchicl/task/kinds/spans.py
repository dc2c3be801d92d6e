"""Each text has any number of labelled spans."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from batchicl.task.inputs import check_labels, is_several
from batchicl.task.kinds.base import EncodedLabels, TaskKind
from batchicl.task.kinds.classification import check_length, with_usual_spellings, worded
from batchicl.task.options import TaskOptions
from batchicl.task.prior import Prior
from batchicl.task.spans import Span, check_not_word_numbers, checked_spans, is_span
from batchicl.task.template import Fields


class Spans(TaskKind):
    """The classes are the spans' labels. Spans do not overlap."""

    name, instruction, answer_title = "spans", "", "Spans"
    aggregator, method, has_classes, has_spans = "tagger", "extract", False, True
    pipeline, max_characters, prompt_cost = "token-classification", 5_000_000, 4

    def recognises(self, labels: list[Any], options: TaskOptions) -> bool:
        rows = (label.get("entities", ()) if isinstance(label, Mapping) else label for label in labels)
        items = [item for row in rows if is_several(row) for item in row]
        is_spans = all(is_span(item) and (isinstance(item, Mapping) or isinstance(item[2], str)) for item in items)
        return bool(items) and is_spans and options.schema is None

    def check_extras(self, given: Sequence[str], prior: Prior | None) -> None:
        if given:
            raise ValueError(f"{given[0]}= is for classification. The tagger makes no use of it.")

    def aligned(self, texts: Sequence[Fields], labels: list[Any]) -> list[Any]:
        if texts and len(texts[0]) > 1:
            raise ValueError("Spans are offsets into one text, but these have several fields.")
        spans = [
            checked_spans(text, label, f"labels[{row}]")
            for row, ((text,), label) in enumerate(zip(texts, labels, strict=True))
        ]
        check_not_word_numbers([text for (text,) in texts], spans)
        return [[span._asdict() for span in row] for row in spans]

    def names_in(self, label: Any) -> list[Any]:
        return (
            [span["label"] for span in label if isinstance(span, Mapping) and "label" in span]
            if is_several(label)
            else []
        )

    def encode(self, labels: list[Any], options: TaskOptions, new_classes: Collection[Any] | None) -> EncodedLabels:
        names = with_usual_spellings(list(map(self.names_in, labels)), options, new_classes)
        for row, given in enumerate(names):
            check_labels(given, f"The span of labels[{row}]")
            for name in given:
                check_length(name, f"A label in labels[{row}]")
        if not any(names):
            raise ValueError("No example has a span. At least one is needed.")
        wording_of = worded([name for given in names for name in given], options.label_names or {})
        index_of = {name: index for index, name in enumerate(wording_of)}
        labels = [
            [span | {"label": name} for span, name in zip(*pair, strict=True)]
            for pair in zip(labels, names, strict=True)
        ]
        spans = [tuple(Span(span["start"], span["end"], index_of[span["label"]]) for span in row) for row in labels]
        members = [tuple(sorted({span.label for span in row})) for row in spans]
        answers = list(map(json.dumps, spans))
        return EncodedLabels(labels, answers, tuple(wording_of), tuple(wording_of.values()), members, spans=spans)
