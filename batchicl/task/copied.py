"""Fields of JSON answers whose values are copied from the text.

If every example copies a field's value from its text, then a query's value must be a part of the query, or null. The
tagger marks such values as spans, and either gives the whole answer or mends the answer that the LM generates.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from batchicl.task import structured
from batchicl.task.numbers import Notation, Number, decimal_mark
from batchicl.task.span_forms import Span
from batchicl.task.span_words import words
from batchicl.task.spelling import compose
from batchicl.task.template import Fields

# With fewer examples, the LM's own reading of the task is the better guide, and the tagger only mends its answers.
# The number is a rough choice.
MIN_EXAMPLES_TO_TAG = 12
# One part of a text can be in only one span, so values that overlap are lost to the tagger. It gives whole answers only
# if this share of the examples' values have a span. It is a rough choice, not tuned.
MIN_SPANNED_SHARE = 0.98
# A key is a choice among fixed values only if it has at most this many. It is a rough choice, not tuned.
MAX_CHOICES = 20
# The estimated chance of a value that no example has must also be at most this. It is a rough choice too.
MAX_NEW_SHARE = 0.1
# The tagger overlooks this share of the values in texts, as it did on the tuning tasks.
MISSED_SHARE = 0.3

Scored = list[tuple[Span, float]]
"""Scored spans each come with their probability, and have the index of a copied field as their label."""
KeyPath = tuple[str | None, ...]
"""A path lists the keys that lead to a value. None stands for every item of a list."""


class Field(NamedTuple):
    """A copied field is a place in the answers whose values, in all examples, are parts of the text."""

    path: KeyPath
    is_number: bool
    is_whole_words: bool
    """If false, a value may be a word's start, as "latte" is of "lattes"."""
    notation: Notation
    """The texts write this field's numbers in this notation."""

    @property
    def name(self) -> str:
        """The name joins the path's keys with dots, as in "items.price"."""
        return ".".join(key for key in self.path if key not in (None, structured.RECORDS))


@dataclass(frozen=True)
class CopiedFields:
    """A task's copied fields convert between its JSON answers and the spans that the tagger marks."""

    fields: list[Field]
    spans: list[tuple[Span, ...]]
    """Each example's values are at these spans, with the index of a field as each span's label."""
    schema: structured.Schema
    is_tagged: bool
    """If true, the tagger gives whole answers, so that nothing is generated."""

    @classmethod
    def find(cls, texts: Sequence[Fields], objects: Sequence[Any], schema: structured.Schema) -> "CopiedFields | None":
        """Find the fields that every example copies from its text, or return None if there are none."""
        joined = list(map("\n".join, texts))
        examples_of_path = defaultdict(list)
        for text, answer in zip(joined, objects, strict=True):
            for path, value in leaves(answer):
                examples_of_path[path].append((text, value))
        notation = _choose_notation(joined, objects)
        paths = [path for path in sorted(examples_of_path, key=str) if not structured.has_choices(schema, path)]
        candidates = (_as_copied_field(path, examples_of_path[path], notation) for path in paths)
        fields = [field for field in candidates if field is not None]
        if not fields:
            return None

        spans = [_spans_of_answer(text, answer, fields) for text, answer in zip(joined, objects, strict=True)]
        are_all_copied = len(fields) == len(examples_of_path)
        are_flat = all(field.is_whole_words and field.path[1:] in ((), (None,)) for field in fields)
        are_apart = sum(map(len, spans)) >= MIN_SPANNED_SHARE * sum(map(len, examples_of_path.values()))
        is_tagged = are_all_copied and are_flat and are_apart and len(set(joined)) >= MIN_EXAMPLES_TO_TAG
        return cls(fields, spans, schema, is_tagged)

    def whole_values(self, text: str, spans: Scored) -> Scored:
        """Return the tagger's spans, with each span of a numeric field moved to cover its whole number.

        Such a span is dropped if it does not stand for exactly one number.
        """
        kept = {span: score for span, score in spans if not self.fields[span.label].is_number}
        for label in {span.label for span, _ in spans if self.fields[span.label].is_number}:
            kept |= self._whole_numbers(text, spans, label)
        return sorted(kept.items())

    def tagged(self, text: str, spans: Scored) -> dict[str, Any]:
        """Build the answer that the tagger's spans give by themselves. The spans come from `whole_values`."""
        required = self.schema.get("required", ())
        answer: dict[str, Any] = {}
        for label, field in enumerate(self.fields):
            values = self._values(text, spans, label)
            key = str(field.path[0])
            is_list = len(field.path) > 1
            if is_list and (values or key in required):
                answer[key] = [value for value, _ in values]
            elif values:
                answer[key] = _likeliest(values)
        keys = [*structured.fields_of(self.schema), *answer]
        return {key: answer.get(key) for key in keys if key in answer or key in required}

    def grounded(self, text: str, answer: Any, spans: Scored, path: KeyPath = ()) -> Any:
        """Return a generated answer with each copied value that the text lacks replaced by the tagger's, or by null.

        An optional key, or an item of a list, is dropped if that leaves it empty. `path` leads to this `answer`.
        """
        if isinstance(answer, dict):
            mended = {key: self.grounded(text, value, spans, (*path, key)) for key, value in answer.items()}
            required = structured.required_keys(self.schema, path)
            emptied = {key for key, value in mended.items() if value is None and answer[key] is not None}
            return {key: value for key, value in mended.items() if key not in emptied or key in required}
        if isinstance(answer, list):
            pairs = ((item, self.grounded(text, item, spans, (*path, None))) for item in answer)
            return [mended_item for item, mended_item in pairs if any(leaves(mended_item)) or not any(leaves(item))]
        label = next((label for label, field in enumerate(self.fields) if field.path == path), None)
        if label is None or not any(leaves(answer)):
            return answer
        return self._grounded_value(text, answer, spans, label)

    def _grounded_value(self, text: str, value: Any, spans: Scored, label: int) -> Any:
        """Return one generated value of a copied field as the text has it, or else the tagger's value, or None."""
        field = self.fields[label]
        places = _places(text, value, field.is_whole_words, field.notation, re.IGNORECASE)
        if places:
            start, end = places[0]
            return text[start:end] if isinstance(value, str) else value
        if field.is_number and type(value) in (int, float):
            misread = _find_misread(text, value, field.notation)
            if misread:
                return misread.value  # The LM chose the figure, but the text tells its sign and scale.
        if None in field.path:
            return None  # In a list, the tagger's value could be another record's.
        values = self._values(text, spans, label)
        return _likeliest(values) if values else None

    def located(self, text: str, answer: Any, spans: Scored, likelihood: float) -> Scored:
        """Return the spans of an answer's copied values. A span that the tagger missed has the LM's `likelihood`."""
        scores = dict(spans)
        found = _spans_of_answer(text, answer, self.fields, scores)
        return [(self._with_sign(text, span, found), scores.get(span, likelihood)) for span in found]

    def chance_right(self, given: Scored, found: Scored) -> float:
        """Return the probability that the values at the `given` spans are right, and the other fields rightly empty.

        `found` has all the spans that the tagger found.
        """
        chance = math.prod(score for _, score in given)
        empty_fields = set(range(len(self.fields))) - {span.label for span, _ in given}
        for label in empty_fields:
            examples_without = sum(all(span.label != label for span in row) for row in self.spans)
            prior_absent = (examples_without + 1) / (len(self.spans) + 2)  # This is Laplace's rule of succession.
            # By Bayes' rule, the text either has no such value, or has one that the tagger overlooked.
            chance *= prior_absent / (prior_absent + (1 - prior_absent) * MISSED_SHARE)
            chance *= math.prod(1 - score for span, score in found if span.label == label)
        return chance

    def _values(self, text: str, spans: Scored, label: int) -> list[tuple[Any, float]]:
        """Return the values that one field's spans hold, with their scores."""
        field = self.fields[label]
        own = [(span, score) for span, score in spans if span.label == label]
        if not field.is_number:
            return [(text[span.start : span.end], score) for span, score in own]
        value_at = {(number.start, number.end): number.value for number in field.notation.find_numbers(text)}
        return [(value_at[span.start, span.end], score) for span, score in own]

    def _with_sign(self, text: str, span: Span, spans: Sequence[Span]) -> Span:
        """Widen a number's span to its sign, unless that takes in another span, such as the "USD" of "-USD 250"."""
        field = self.fields[span.label]
        numbers = field.notation.find_numbers(text) if field.is_number else []
        start, end = next((number.extent for number in numbers if number.start == span.start), span[:2])
        widened = Span(start, end, span.label)
        is_free = all(other == span or not _overlap(widened, other) for other in spans)
        return widened if is_free else span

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


def _as_copied_field(path: KeyPath, examples: list[tuple[str, Any]], notation: Notation) -> Field | None:
    """Return the field at this path if each of its (text, value) examples copies its value, and otherwise None."""
    are_strings = [isinstance(value, str) for _, value in examples]
    is_number = not any(are_strings)
    if not is_number and not all(are_strings):
        return None
    notation = notation.taught(examples if is_number else ())
    for is_whole_words in (True, False):
        if all(_places(text, value, is_whole_words, notation) for text, value in examples):
            return Field(path, is_number, is_whole_words, notation)
    return None


def _likeliest(values: list[tuple[Any, float]]) -> Any:
    """Return the value with the highest score."""
    value, _ = max(values, key=lambda pair: pair[1])
    return value


def _is_meant(text: str, number: Number, spans: Scored, notation: Notation) -> bool:
    """Tell whether the spans within a number stand for all of it. Groups that a space parts may be two numbers."""
    within = [span for span, _ in spans if _overlap(span, number)]
    if number.value is None or len({span.label for span in within}) > 1:
        return False
    written = text[number.start : number.end]
    gaps = [number.start + gap.start() for gap in re.finditer(r"(?<=\d) (?=[1-9])", written)]
    is_spanned = all(within[0].start < gap < within[-1].end - 1 for gap in gaps)
    # With a decimal comma, spaces are the usual way to group digits.
    return is_spanned or notation.point == "," or "," in written


def _find_misread(text: str, value: float, notation: Notation) -> Number | None:
    """Find the number that gives this value if its marks are read in another way, or left out."""
    bare = (number for number in notation.find_numbers(text) if number.marks and number.digits == value)
    return notation.find_source(text, value) or next(bare, None)


def _overlap(span: Span, other: Span | Number) -> bool:
    return span.start < other.end and other.start < span.end


def _choose_notation(texts: Sequence[str], objects: Sequence[Any]) -> Notation:
    """Choose the notation in which the texts hold most of their answers' numbers."""
    wanted = [{value for _, value in leaves(answer) if not isinstance(value, str)} for answer in objects]

    def count_found(notation: Notation) -> int:
        pairs = zip(texts, wanted, strict=True)
        return sum(notation.find_source(text, value) is not None for text, values in pairs for value in values)

    # The first of equally good notations wins, so the texts' commonest decimal mark goes first.
    points = ".," if decimal_mark(texts) == "." else ",."
    candidates = (Notation(*choices) for choices in product(points, (True, False), (True, False)))
    return max(candidates, key=count_found)


def closed_sets(texts: Sequence[Fields], objects: Sequence[dict[str, Any]]) -> dict[str, list[str]]:
    """Find the keys that have a few strings again and again and are not copied, and return each key's strings."""
    choices = {}
    for key in {key for answer in objects for key in answer}:
        # Copies of an example count once.
        examples = {
            ("\n".join(text), str(answer[key])): answer[key]
            for text, answer in zip(texts, objects, strict=True)
            if answer.get(key) is not None
        }
        counts = Counter(string for _, string in examples)
        if not 1 < len(counts) <= MAX_CHOICES or not all(isinstance(value, str) for value in examples.values()):
            continue
        # The share of values that were seen once estimates the chance of a new value (Good, 1953).
        seen_once = list(counts.values()).count(1)
        if (seen_once + 1) / len(examples) > MAX_NEW_SHARE:
            continue
        is_copied = all(_places(text, string, is_whole=False, notation=Notation()) for text, string in examples)
        if not is_copied:
            choices[key] = sorted(counts)
    return choices


def leaves(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield each scalar within a JSON value together with its path, apart from nulls and empty strings."""
    if isinstance(value, dict):
        for key, part in value.items():
            yield from leaves(part, (*path, key))
    elif isinstance(value, list):
        for item in value:
            yield from leaves(item, (*path, None))
    elif value not in (None, ""):
        yield path, value


def _places(text: str, value: Any, is_whole: bool, notation: Notation, flags: int = 0) -> list[tuple[int, int]]:
    """Find where a text has a value. A string must start where a word does, and if `is_whole`, end where one does."""
    if isinstance(value, bool):
        return []
    if not isinstance(value, str):
        return [(number.start, number.end) for number in notation.find_numbers(text) if number.value == value]
    pattern = r"\s+".join(map(re.escape, compose(value).split()))
    if not pattern:
        return []
    found = [match.span() for match in re.finditer(pattern, text, flags)]
    if not found:
        return []
    starts, ends = map(set, zip(*words(text), strict=True))
    return [(start, end) for start, end in found if start in starts and (end in ends or not is_whole)]


def _spans_of_answer(text: str, answer: Any, fields: list[Field], likely: Container[Span] = ()) -> tuple[Span, ...]:
    """Give each copied value of an answer a span of its own: a `likely` span if one is free, or else the first free."""
    label_of_path = {field.path: label for label, field in enumerate(fields)}
    # The longest values go first, since they have the fewest places.
    longest_first = sorted(leaves(answer), key=lambda leaf: (-len(str(leaf[1])), str(leaf)))
    taken: list[Span] = []
    for path, value in longest_first:
        if path not in label_of_path:
            continue
        label = label_of_path[path]
        field = fields[label]
        spans = (Span(start, end, label) for start, end in _places(text, value, field.is_whole_words, field.notation))
        free = [span for span in spans if not any(_overlap(span, other) for other in taken)]
        if free:
            taken.append(next((span for span in free if span in likely), free[0]))
    return tuple(sorted(taken))
