"""Fields of JSON answers whose values are parts of the text. A query's values are then parts of its own, or null."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from batchicl.task import structured
from batchicl.task.numbers import Notation, Number, decimal_mark
from batchicl.task.spans import Span, words
from batchicl.task.spelling import compose
from batchicl.task.template import Fields

# With fewer examples, the LM's own reading of the task is the better guide, and the tagger only mends its answers.
MIN_EXAMPLES_TO_TAG = 12

MAX_CHOICES, MAX_NEW_SHARE = 20, 0.1

# The share of the values in texts that the tagger overlooks, as on the tuning tasks.
MISSED_SHARE = 0.3

Scored = list[tuple[Span, float]]
KeyPath = tuple[str | None, ...]
"""The keys that lead to a value. None stands for every item of a list."""


class Field(NamedTuple):
    path: KeyPath
    is_number: bool
    is_whole_words: bool
    """If not, a value may be a word's start, as "latte" is of "lattes"."""
    notation: Notation

    @property
    def name(self) -> str:
        return ".".join(key for key in self.path if key not in (None, structured.RECORDS))


@dataclass(frozen=True)
class CopiedFields:
    fields: list[Field]
    spans: list[tuple[Span, ...]]
    """For each example, with the index of a field as each one's label."""
    schema: structured.Schema
    is_tagged: bool
    """Whether the tagger gives whole answers, so that nothing is generated."""

    @classmethod
    def find(cls, texts: Sequence[Fields], objects: Sequence[Any], schema: structured.Schema) -> "CopiedFields | None":
        joined = list(map("\n".join, texts))
        values = defaultdict(list)
        for row, answer in enumerate(objects):
            for path, value in leaves(answer):
                values[path].append((row, value))
        shared_notation = _choose_notation(joined, objects)
        fields = []
        for path, found in sorted(values.items(), key=lambda item: str(item[0])):
            kinds = {isinstance(value, str) for _, value in found}
            if len(kinds) == 1 and not structured.has_choices(schema, path):
                is_number = False in kinds
                notation = shared_notation.taught((joined[row], value) for row, value in found if is_number)
                for is_whole in (True, False):
                    if all(_places(joined[row], value, is_whole, notation) for row, value in found):
                        fields.append(Field(path, is_number, is_whole, notation))
                        break
        if not fields:
            return None
        labelled = [_spans(text, answer, fields) for text, answer in zip(joined, objects, strict=True)]
        is_flat = all(field.is_whole_words and field.path[1:] in ((), (None,)) for field in fields)
        # One part of a text can be in only one span.
        is_apart = sum(map(len, labelled)) >= 0.98 * sum(map(len, values.values()))
        is_tagged = is_flat and is_apart and len(fields) == len(values) and len(set(joined)) >= MIN_EXAMPLES_TO_TAG
        return cls(fields, labelled, schema, is_tagged)

    def whole_values(self, text: str, spans: Scored) -> Scored:
        """The tagger's spans, with each of a numeric field on its whole number. One that is not one number is gone."""
        kept = {span: score for span, score in spans if not self.fields[span.label].is_number}
        for label in {span.label for span, _ in spans if self.fields[span.label].is_number}:
            kept |= self._whole_numbers(text, spans, label)
        return sorted(kept.items())

    def tagged(self, text: str, spans: Scored) -> dict[str, Any]:
        """The answer that these `whole_values` give by themselves."""
        answer: dict[str, Any] = {}
        for number, field in enumerate(self.fields):
            values = self._values(text, spans, number)
            key = str(field.path[0])
            in_order = [value for value, _ in values]
            if values:
                answer[key] = in_order if field.path[1:] else max(values, key=lambda pair: pair[1])[0]
            elif field.path[1:] and key in self.schema.get("required", ()):
                answer[key] = []
        keys = [*structured.fields_of(self.schema), *answer]
        return {key: answer.get(key) for key in keys if key in answer or key in self.schema.get("required", ())}

    def grounded(self, text: str, answer: Any, spans: Scored, path: KeyPath = ()) -> Any:
        """A generated answer, in which each copied value that the text lacks gives way to the tagger's, or to null."""
        if isinstance(answer, dict):
            kept = {key: self.grounded(text, value, spans, (*path, key)) for key, value in answer.items()}
            needed = structured.required_keys(self.schema, path)
            return {
                key: value for key, value in kept.items() if value is not None or answer[key] is None or key in needed
            }
        if isinstance(answer, list):
            pairs = ((item, self.grounded(text, item, spans, (*path, None))) for item in answer)
            return [kept for item, kept in pairs if any(leaves(kept)) or not any(leaves(item))]
        number = next((at for at, field in enumerate(self.fields) if field.path == path), None)
        if number is None or not any(leaves(answer)):
            return answer
        field = self.fields[number]
        if places := _places(text, answer, field.is_whole_words, field.notation, re.IGNORECASE):
            return text[slice(*places[0])] if isinstance(answer, str) else answer
        is_numeric = field.is_number and type(answer) in (int, float)
        if is_numeric and (misread := _find_misread(text, answer, field.notation)):
            return misread.value  # the LM chose the figure, but its sign and scale are the text's to tell
        others = [] if None in path else self._values(text, spans, number)  # in a list, they could be another record's
        return max(others, key=lambda pair: pair[1])[0] if others else None

    def located(self, text: str, answer: Any, spans: Scored, likelihood: float) -> Scored:
        """Where an answer's copied values are. One that the tagger did not find has the LM's `likelihood`."""
        scores = dict(spans)
        found = _spans(text, answer, self.fields, scores)
        return [(self._with_sign(text, span, found), scores.get(span, likelihood)) for span in found]

    def chance_right(self, given: Scored, found: Scored) -> float:
        """That the values at the `given` spans are right, and the other fields empty. `found` are all the tagger's."""
        chance = math.prod(score for _, score in given)
        for number in set(range(len(self.fields))) - {span.label for span, _ in given}:
            lacking = sum(all(span.label != number for span in row) for row in self.spans)
            absent = (lacking + 1) / (len(self.spans) + 2)
            chance *= absent / (absent + (1 - absent) * MISSED_SHARE)
            chance *= math.prod(1 - score for span, score in found if span.label == number)
        return chance

    def _values(self, text: str, spans: Scored, number: int) -> list[tuple[Any, float]]:
        own = [(span, score) for span, score in spans if span.label == number]
        if not self.fields[number].is_number:
            return [(text[span.start : span.end], score) for span, score in own]
        value_at = {each[:2]: each.value for each in self.fields[number].notation.find_numbers(text)}
        return [(value_at[span[:2]], score) for span, score in own]

    def _with_sign(self, text: str, span: Span, spans: Sequence[Span]) -> Span:
        """Widen a number's span to its sign, unless that takes in another span, such as the "USD" of "-USD 250"."""
        field = self.fields[span.label]
        numbers = field.notation.find_numbers(text) if field.is_number else []
        start, end = next((number.extent for number in numbers if number.start == span.start), span[:2])
        is_free = all(other == span or other.end <= start or end <= other.start for other in spans)
        return Span(start, end, span.label) if is_free else span

    def _whole_numbers(self, text: str, spans: Scored, label: int) -> dict[Span, float]:
        """Return the numbers that the spans of one numeric field stand for, with their scores."""
        field = self.fields[label]
        numbers = field.notation.find_numbers(text)
        kept: dict[Span, float] = {}
        best_in_doubt = 0.0
        for span, score in spans:
            touched = [number for number in numbers if span.label == label and _overlap(span, number)]
            if len(touched) != 1:
                continue
            (number,) = touched
            if _is_meant(text, number, spans, field.notation):
                whole = Span(number.start, number.end, label)
                kept[whole] = max(score, kept.get(whole, 0.0))
            elif number.value is None and None not in field.path:
                best_in_doubt = max(best_in_doubt, score)
        # Where the likeliest number cannot be read, the answer is null, and not the next likeliest.
        return {span: score for span, score in kept.items() if score >= best_in_doubt}


def _is_meant(text: str, number: Number, spans: Scored, notation: Notation) -> bool:
    """Whether spans within a number stand for all of it. Groups that a space parts may be two numbers."""
    within = [span for span, _ in spans if _overlap(span, number)]
    if number.value is None or len({span.label for span in within}) > 1:
        return False
    written = text[number.start : number.end]
    gaps = [number.start + gap.start() for gap in re.finditer(r"(?<=\d) (?=[1-9])", written)]
    is_spanned = all(within[0].start < gap < within[-1].end - 1 for gap in gaps)
    return is_spanned or notation.point == "," or "," in written  # which is where spaces are the usual way


def _find_misread(text: str, value: float, notation: Notation) -> Number | None:
    """Find the number that gives this value if its marks are read in another way, or left out."""
    bare = (number for number in notation.find_numbers(text) if number.marks and number.digits == value)
    return notation.find_source(text, value) or next(bare, None)


def _overlap(span: Span, number: Number) -> bool:
    return span.start < number.end and number.start < span.end


def _choose_notation(texts: Sequence[str], objects: Sequence[Any]) -> Notation:
    """The one in which the texts hold most of their answers' numbers."""
    wanted = [{value for _, value in leaves(answer) if not isinstance(value, str)} for answer in objects]

    def count_found(notation: Notation) -> int:
        pairs = zip(texts, wanted, strict=True)
        return sum(notation.find_source(text, value) is not None for text, values in pairs for value in values)

    points = sorted(".,", key=decimal_mark(texts).__ne__)
    return max((Notation(*each) for each in product(points, (True, False), (True, False))), key=count_found)


def closed_sets(texts: Sequence[Fields], objects: Sequence[dict[str, Any]]) -> dict[str, list[str]]:
    """The keys that are no parts of their texts, and have a few strings again and again; with those strings."""
    found = {}
    for key in {key for answer in objects for key in answer}:
        pairs = {
            ("\n".join(text), str(answer[key])): answer[key]
            for text, answer in zip(texts, objects, strict=True)
            if answer.get(key) is not None
        }
        counts = Counter(value for _, value in pairs)
        # The share of values that were seen once estimates the chance of a new one (Good, 1953).
        is_closed = (
            1 < len(counts) <= MAX_CHOICES and (list(counts.values()).count(1) + 1) / len(pairs) <= MAX_NEW_SHARE
        )
        if (
            is_closed
            and all(isinstance(value, str) for value in pairs.values())
            and not all(_places(text, value, False, Notation()) for text, value in pairs)
        ):
            found[key] = sorted(counts)
    return found


def leaves(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """All but nulls and empty strings."""
    if isinstance(value, dict | list):
        for key, part in value.items() if isinstance(value, dict) else ((None, item) for item in value):
            yield from leaves(part, (*path, key))
    elif value not in (None, ""):
        yield path, value


def _places(text: str, value: Any, is_whole: bool, notation: Notation, flags: int = 0) -> list[tuple[int, int]]:
    if isinstance(value, bool):
        return []
    if not isinstance(value, str):
        return [number[:2] for number in notation.find_numbers(text) if number.value == value]
    pattern = r"\s+".join(map(re.escape, compose(value).split()))
    if not pattern or not (found := [match.span() for match in re.finditer(pattern, text, flags)]):
        return []
    starts, ends = map(set, zip(*words(text), strict=True))
    return [(start, end) for start, end in found if start in starts and (end in ends or not is_whole)]


def _spans(text: str, answer: Any, fields: list[Field], likely: Any = ()) -> tuple[Span, ...]:
    """Each value at its first free place, or at a `likely` one. The longest go first, since they have fewest."""
    number_of_path = {field.path: number for number, field in enumerate(fields)}
    taken = list[Span]()
    for path, value in sorted(leaves(answer), key=lambda leaf: (-len(str(leaf[1])), str(leaf))):
        if (number := number_of_path.get(path)) is not None:
            field = fields[number]
            places = (Span(*place, number) for place in _places(text, value, field.is_whole_words, field.notation))
            free = [
                span for span in places if all(span.end <= other.start or other.end <= span.start for other in taken)
            ]
            taken += sorted(free, key=lambda span: span not in likely)[:1]
    return tuple(sorted(taken))
