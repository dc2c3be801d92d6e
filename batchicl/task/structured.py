"""Answers that are JSON objects: their schema, and the one way in which they are written."""

import importlib
import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from batchicl.task.inputs import WrongTypeError, as_several, as_text
from batchicl.utils.extras import require

Schema = dict[str, Any]

# An answer that is a list of records is written as an object with this one key.
RECORDS = "list of records"
# A longer schema suggests that the answers' keys are data. The limit is a rough choice, not tuned.
MAX_SCHEMA_CHARACTERS = 200_000
# llguidance holds a schema's numbers as floats, which are exact up to this integer.
MAX_EXACT_INTEGER = 2**53
# References and alternatives are followed this deep, which ends a schema that refers to itself. It is a rough choice.
_MAX_DEPTH = 8

_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}
# Under these keywords, a schema has a dict whose keys are names, and not further keywords.
_KEYWORDS_WITH_NAMES = ("properties", "patternProperties", "$defs", "definitions")
# Decoding spaces JSON as `json.dumps` does. With no free white space, a model cannot use up its tokens on that.
_STYLE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False, "lenient": False}


def is_object(label: Any) -> bool:
    """Tell whether a label is a mapping or a pydantic model."""
    return isinstance(label, Mapping) or hasattr(label, "model_dump")


def are_records(labels: Sequence[Any]) -> bool:
    """Tell whether the answers are lists of objects."""
    return any(is_object(item) for label in labels if isinstance(label, list | tuple) for item in label)


def for_records(schema: Schema | None) -> Schema | None:
    """Return the schema of the object that wraps a list of records, given the schema of the list or of one record."""
    if schema is None:
        return None
    shared: Schema = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    rest = {key: part for key, part in schema.items() if key not in shared}
    records = rest if rest.get("type") == "array" else {"type": "array", "items": rest}
    return {"type": "object", "properties": {RECORDS: records}, "required": [RECORDS], **shared}


def as_answer(value: Any) -> Any:
    """Return an answer as the caller knows it, which for a list of records is without the wrapping object."""
    return value[RECORDS] if isinstance(value, dict) and list(value) == [RECORDS] else value


def as_schema(given: Any) -> Schema:
    """Convert a JSON Schema or a pydantic model to a plain dict."""
    schema = given.model_json_schema() if hasattr(given, "model_json_schema") else given
    if not isinstance(schema, Mapping):
        raise WrongTypeError(f"schema must be a JSON Schema as a dict, or a pydantic model, not {given!r:.60}.")
    return _as_data(schema, "schema")


def as_objects(labels: Sequence[Any], name: str = "labels") -> list[dict[str, Any]]:
    """Convert labels (mappings, pydantic models or JSON text) to plain dicts."""
    objects = []
    may_be_records = not any(map(is_object, labels))
    for row, label in enumerate(labels):
        value = parse_object(label) if isinstance(label, str) else _dump(label)
        if may_be_records and isinstance(value, list | tuple):
            value = {RECORDS: list(map(_dump, value))}
        if not isinstance(value, Mapping):
            raise WrongTypeError(f"The answers are JSON objects, so {name}[{row}] must be a dict, not {label!r:.60}.")
        objects.append(_as_data(value, f"{name}[{row}]"))
    return objects


def parse_object(text: Any) -> dict[str, Any] | None:
    """Parse the text as a JSON object, or return None if it is not one."""
    try:
        value = json.loads(text, parse_float=_finite, parse_constant=_finite)
    except (ValueError, TypeError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def resolve_schema(objects: Sequence[Any], given: Schema | None) -> Schema:
    """Return the schema that decoding follows: the `given` schema, checked, or else one inferred from the objects.

    A given schema is closed to the keys that it does not name, unless an example has such a key.
    """
    if given is None:
        schema = infer_schema(objects)
        grammar(schema)  # This refuses a schema that decoding cannot enforce.
        return schema
    given = {"type": "object"} | given
    grammar(given)
    if given["type"] not in ("object", ["object"]):
        raise ValueError(f"This schema is not supported: answers are objects, and its type is {given['type']!r}.")
    for row, problem in misfits(objects, given):
        raise ValueError(f"labels[{row}] {problem}")
    closed = _close(given)
    return given if any(misfits(objects, closed)) else closed


def check_enforceable(answers: Sequence[str], schema: Schema) -> None:
    """Refuse a schema that decoding would bend, or under which it could not write the examples' own answers."""
    large = [number for number in _integers(schema) if abs(number) > MAX_EXACT_INTEGER]
    if large:
        raise ValueError(f"This schema is not supported: {large[0]} would be rounded. Write such numbers as strings.")
    llguidance = _extra("llguidance")
    matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar(schema), log_level=0)
    for answer in dict.fromkeys(answers):
        trial = matcher.deep_copy()
        content = answer.encode()
        taken = trial.try_consume_tokens(list(content))
        if trial.is_error():
            raise ValueError(f"This schema is not supported: {trial.get_error().splitlines()[0]}")
        if taken < len(content) or not trial.is_accepting():
            start = content[:taken].decode(errors="ignore")
            raise ValueError(
                f"Decoding could not write labels[{answers.index(answer)}] under this schema: it could not go on from "
                f"{start[-40:]!r} to {answer[len(start) :][:20]!r}. Change that value, or the schema. Under a format, "
                "a time needs its zone, as in 10:00:00Z."
            )


def infer_schema(values: Sequence[Any]) -> Schema:
    """Infer a schema from values, with the keys that all objects have required, and in their average order.

    A few examples cannot show that a number is always whole, or that a text always has a value for a key.
    """
    types = {_TYPES.get(type(value), "null") for value in values}
    schema: Schema = {"type": sorted(types)} if types - {"null"} else {}
    objects = [value for value in values if isinstance(value, dict)]
    if objects:
        schema |= _infer_properties(objects)
    if "array" in types:
        schema["items"] = infer_schema([item for value in values if isinstance(value, list) for item in value])
    return schema


def _infer_properties(objects: Sequence[dict[str, Any]]) -> Schema:
    """Infer the keywords of a schema that describe these objects' keys."""
    # A key's place in an object runs from 0 to 1. Fractions are exact, so the order of the objects cannot matter.
    places = defaultdict(list)
    for value in objects:
        for index, key in enumerate(value):
            places[key].append(Fraction(2 * index + 1, 2 * len(value)))
    keys = sorted(places, key=lambda key: (sum(places[key]) / len(places[key]), key))
    values_of = {key: [value[key] for value in objects if key in value] for key in keys}
    return {
        "properties": {key: infer_schema([None, *values_of[key]]) for key in keys},  # Any key may be null.
        "required": [key for key in keys if len(places[key]) == len(objects)],
        "additionalProperties": False,
    }


def serialise(value: Any, schema: Schema) -> str:
    """Serialise a value as decoding would write it: with keys in the schema's order, and DEL escaped."""
    return json.dumps(_order_keys(value, schema, schema), ensure_ascii=False).replace("\x7f", "\\u007f")


def fields_of(schema: Schema) -> list[str]:
    """List the top-level keys that a schema names."""
    return list(dict.fromkeys(key for option in _options(schema, schema) for key in option.get("properties", ())))


def required_keys(schema: Schema, path: Sequence[str | None]) -> set[str]:
    """Return the keys that the schema requires of the object at this path."""
    return {key for option in _at(schema, path) for key in option.get("required", ())}


def has_choices(schema: Schema, path: Sequence[str | None]) -> bool:
    """Tell whether the schema limits the value at this path to fixed choices."""
    return any("enum" in option or "const" in option for option in _at(schema, path))


def with_choices(schema: Schema, choices: Mapping[str, list[Any]]) -> Schema:
    """Return an inferred schema in which each key of `choices` may have only its listed values, or null."""
    parts = {
        key: {"enum": [*choices[key], None]} if key in choices else part for key, part in schema["properties"].items()
    }
    return schema | {"properties": parts}


def _at(schema: Schema, path: Sequence[str | None]) -> list[Schema]:
    """Return the parts of a schema that apply to the value at this path of keys. None stands for an item of a list."""
    options = _options(schema, schema)
    for key in path:
        parts = (option.get("items") if key is None else option.get("properties", {}).get(key) for option in options)
        options = [option for part in parts for option in _options(part, schema)]
    return options


def typed_fields(schema: Schema) -> list[str]:
    """Describe each top-level key with its types, such as "price (number)"."""
    parts = {key: part for option in _options(schema, schema) for key, part in option.get("properties", {}).items()}
    return [f"{key} ({_describe_types(part, schema)})" for key, part in parts.items()]


def _describe_types(node: Any, root: Schema) -> str:
    names = []
    for option in _options(node, root):
        if "type" in option:
            names += as_several(option["type"])
        elif "enum" in option:
            names.append("choice")
    return " or ".join(name for name in dict.fromkeys(names) if name != "null") or "any"


def grammar(schema: Schema) -> str:
    """Build the llguidance grammar for a schema, and refuse one that it cannot enforce in full."""
    if len(json.dumps(schema)) > MAX_SCHEMA_CHARACTERS:
        raise ValueError(
            f"The schema has over {MAX_SCHEMA_CHARACTERS:,} characters. If its keys are data, pass schema=."
        )
    text = _lark(schema)
    _, problems = _extra("llguidance").LLMatcher.validate_grammar_with_warnings(text)
    if problems:
        raise ValueError(f"This schema is not supported: {problems[0].splitlines()[0]}")
    return text


def _lark(schema: Schema) -> str:
    """Write a Lark grammar for an optional space and then JSON that follows the schema."""
    return f'start: " "? answer\nanswer: %json {json.dumps(schema | {"x-guidance": _STYLE})}\n'


def _extra(name: str) -> Any:
    """Import a module of the "json" extra, or raise an error that says how to install it."""
    require("json")
    return importlib.import_module(name)


def misfits(objects: Sequence[Any], schema: Schema) -> Iterator[tuple[int, str]]:
    """Yield the index and problem of each object that fails the schema. The empty registry fetches no reference."""
    jsonschema = _extra("jsonschema")
    validator = jsonschema.validators.validator_for(schema)(schema, registry=_extra("referencing").Registry())
    for row, value in enumerate(objects):
        try:
            error = jsonschema.exceptions.best_match(validator.iter_errors(value))
        except RecursionError:
            raise ValueError("This schema is not supported: a $ref in it leads only to itself.") from None
        if error:
            yield row, f"does not fit the schema, at {error.json_path}: {error.message:.200}"


def _dump(label: Any) -> Any:
    """Convert a pydantic model to JSON data. Any other label stays as it is."""
    return label.model_dump(mode="json", by_alias=True) if hasattr(label, "model_dump") else label


def _finite(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(f"{text} is not a JSON number.")
    return number


def _integers(node: Any) -> list[int]:
    """List the integers anywhere within JSON data."""
    if isinstance(node, dict):
        node = list(node.values())
    if isinstance(node, list):
        return [number for part in node for number in _integers(part)]
    return [node] if isinstance(node, int) else []


def _as_data(value: Any, where: str) -> Any:
    """Copy a value as plain JSON data, converting NumPy's types and any mappings. Errors call it by `where`."""

    def plain(part: Any) -> Any:
        if isinstance(part, np.generic | np.ndarray):
            return part.tolist()
        if isinstance(part, Mapping):
            return dict(part)
        raise TypeError(f"it holds a {type(part).__name__}")

    try:
        return json.loads(as_text(json.dumps(value, ensure_ascii=False, allow_nan=False, default=plain)))
    except (TypeError, ValueError, RecursionError) as error:
        raise WrongTypeError(f"{where} is not JSON data: {error}.") from error


def _close(node: Any, of_names: bool = False) -> Any:
    """Forbid additional properties by default. `of_names` marks a dict whose keys are names, not schema keywords."""
    if isinstance(node, list):
        return list(map(_close, node))
    if not isinstance(node, dict):
        return node
    if of_names:
        return {key: _close(part) for key, part in node.items()}
    closed: Schema = {"additionalProperties": False} if "properties" in node else {}
    for keyword, part in node.items():
        is_data = keyword in ("const", "enum")
        closed[keyword] = part if is_data else _close(part, of_names=keyword in _KEYWORDS_WITH_NAMES)
    return closed


def _options(node: Any, root: Schema, depth: int = 0) -> list[Schema]:
    """List a part of a schema together with all the parts that it refers to or chooses among."""
    if not isinstance(node, dict) or depth > _MAX_DEPTH:
        return []
    others = [part for key in ("allOf", "anyOf", "oneOf") for part in node.get(key, ())]
    if str(node.get("$ref")).startswith("#"):
        target: Any = root
        for step in node["$ref"].split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        others.append(target)
    return [node, *(option for other in others for option in _options(other, root, depth + 1))]


def _is_whole(option: Schema) -> bool:
    """Tell whether decoding writes a whole number without a point under this part of a schema."""
    return "integer" in option.get("type", ()) or "enum" in option or "const" in option


def _order_keys(value: Any, node: Any, root: Schema) -> Any:
    """Return a value with its keys in the order of the schema's `node`, and any keys that it does not name last."""
    options = _options(node, root)
    if isinstance(value, list):
        items = next((option["items"] for option in options if "items" in option), None)
        return [_order_keys(item, items, root) for item in value]
    if isinstance(value, float) and value.is_integer() and any(map(_is_whole, options)):
        return int(value)  # pandas gives whole numbers as floats where a column has gaps.
    if not isinstance(value, dict):
        return value
    # The first alternative that names all the keys sets their order. If none does, the alternatives are merged.
    alternatives = [option["properties"] for option in options if "properties" in option]
    known = next((properties for properties in alternatives if value.keys() <= properties.keys()), None)
    if not known:
        known = {key: part for properties in alternatives for key, part in properties.items()}
    keys = [*(key for key in known if key in value), *sorted(value.keys() - known.keys())]
    for_others = next((option["additionalProperties"] for option in options if "additionalProperties" in option), None)
    return {key: _order_keys(value[key], known.get(key, for_others), root) for key in keys}
