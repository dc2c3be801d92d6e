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
MAX_SCHEMA_CHARACTERS = 200_000
# llguidance holds a schema's numbers as floats.
MAX_EXACT_INTEGER = 2**53
_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}
# As `json.dumps` writes. With no free white space, a model cannot use up its tokens on that.
_STYLE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False, "lenient": False}


def is_object(label: Any) -> bool:
    return isinstance(label, Mapping) or hasattr(label, "model_dump")


def are_records(labels: Sequence[Any]) -> bool:
    """Whether the answers are lists of objects."""
    return any(is_object(item) for label in labels if isinstance(label, list | tuple) for item in label)


def for_records(schema: Schema | None) -> Schema | None:
    """From the schema of a list of records, or of one."""
    if schema is None:
        return None
    shared: Schema = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    rest = {key: part for key, part in schema.items() if key not in shared}
    records = rest if rest.get("type") == "array" else {"type": "array", "items": rest}
    return {"type": "object", "properties": {RECORDS: records}, "required": [RECORDS], **shared}


def as_answer(value: Any) -> Any:
    """As the caller has it."""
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
    is_list = not any(map(is_object, labels))
    for row, label in enumerate(labels):
        value = parse_object(label) if isinstance(label, str) else _dump(label)
        value = {RECORDS: list(map(_dump, value))} if is_list and isinstance(value, list | tuple) else value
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
    """The schema that decoding follows. A given one is closed to keys it does not name, unless an example has some."""
    if given is None:
        schema = infer_schema(objects)
        grammar(schema)
        return schema
    given = {"type": "object"} | given
    grammar(given)
    if given["type"] not in ("object", ["object"]):
        raise ValueError(f"This schema is not supported: answers are objects, and its type is {given['type']!r}.")
    for row, problem in misfits(objects, given):
        raise ValueError(f"labels[{row}] {problem}")
    return given if any(misfits(objects, _close(given))) else _close(given)


def check_enforceable(answers: Sequence[str], schema: Schema) -> None:
    """Refuses a schema that decoding would bend, and one under which it could not write the examples' own answers."""
    if large := [number for number in _integers(schema) if abs(number) > MAX_EXACT_INTEGER]:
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
    if objects := [value for value in values if isinstance(value, dict)]:
        places = defaultdict(list)
        for value in objects:
            for at, key in enumerate(value):
                places[key].append(Fraction(2 * at + 1, 2 * len(value)))
        keys = sorted(places, key=lambda key: (sum(places[key]) / len(places[key]), key))
        values_of = {key: [None, *(value[key] for value in objects if key in value)] for key in keys}
        schema["properties"] = {key: infer_schema(values_of[key]) for key in keys}
        schema |= {"required": [key for key in keys if len(places[key]) == len(objects)], "additionalProperties": False}
    if "array" in types:
        schema["items"] = infer_schema([item for value in values if isinstance(value, list) for item in value])
    return schema


def serialise(value: Any, schema: Schema) -> str:
    """Serialise a value as decoding would write it: with keys in the schema's order, and DEL escaped."""
    return json.dumps(_order_keys(value, schema, schema), ensure_ascii=False).replace("\x7f", "\\u007f")


def fields_of(schema: Schema) -> list[str]:
    return list(dict.fromkeys(key for option in _options(schema, schema) for key in option.get("properties", ())))


def required_keys(schema: Schema, path: Sequence[str | None]) -> set[str]:
    return {key for option in _at(schema, path) for key in option.get("required", ())}


def has_choices(schema: Schema, path: Sequence[str | None]) -> bool:
    return any("enum" in option or "const" in option for option in _at(schema, path))


def with_choices(schema: Schema, choices: Mapping[str, list[Any]]) -> Schema:
    """An inferred schema in which these keys may have only these values, or null."""
    parts = {
        key: {"enum": [*choices[key], None]} if key in choices else part for key, part in schema["properties"].items()
    }
    return schema | {"properties": parts}


def _at(schema: Schema, path: Sequence[str | None]) -> list[Schema]:
    """The parts for a value under these keys. None stands for an item of a list."""
    options = _options(schema, schema)
    for key in path:
        parts = (option.get("items") if key is None else option.get("properties", {}).get(key) for option in options)
        options = [option for part in parts for option in _options(part, schema)]
    return options


def typed_fields(schema: Schema) -> list[str]:
    """For a summary, such as "price (number)"."""
    parts = {key: part for option in _options(schema, schema) for key, part in option.get("properties", {}).items()}

    def types(part: Any) -> str:
        names = [
            name
            for option in _options(part, schema)
            for name in as_several(option.get("type", (["choice"] if "enum" in option else [])))
        ]
        return " or ".join(name for name in dict.fromkeys(names) if name != "null") or "any"

    return [f"{key} ({types(part)})" for key, part in parts.items()]


def grammar(schema: Schema) -> str:
    """Build the llguidance grammar for a schema, and refuse one that it cannot enforce in full."""
    if len(json.dumps(schema)) > MAX_SCHEMA_CHARACTERS:
        raise ValueError(
            f"The schema has over {MAX_SCHEMA_CHARACTERS:,} characters. If its keys are data, pass schema=."
        )
    _, problems = _extra("llguidance").LLMatcher.validate_grammar_with_warnings(text := _lark(schema))
    if problems:
        raise ValueError(f"This schema is not supported: {problems[0].splitlines()[0]}")
    return text


def _lark(schema: Schema) -> str:
    return f'start: " "? answer\nanswer: %json {json.dumps(schema | {"x-guidance": _STYLE})}\n'


def _extra(name: str) -> Any:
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
    return label.model_dump(mode="json", by_alias=True) if hasattr(label, "model_dump") else label


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a JSON number.")
    return number


def _integers(node: Any) -> list[int]:
    if isinstance(node, dict | list):
        return [number for part in (node.values() if isinstance(node, dict) else node) for number in _integers(part)]
    return [node] if isinstance(node, int) else []


def _as_data(value: Any, where: str) -> Any:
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
    if not isinstance(node, dict):
        return list(map(_close, node)) if isinstance(node, list) else node
    if of_names:
        return {key: _close(part) for key, part in node.items()}
    named = "properties", "patternProperties", "$defs", "definitions"
    closed = {key: part if key in ("const", "enum") else _close(part, key in named) for key, part in node.items()}
    return {"additionalProperties": False} | closed if "properties" in node else closed


def _options(node: Any, root: Schema, depth: int = 0) -> list[Schema]:
    """A part of a schema, and all that it refers to or chooses among."""
    if not isinstance(node, dict) or depth > 8:
        return []
    others = [part for key in ("allOf", "anyOf", "oneOf") for part in node.get(key, ())]
    if str(node.get("$ref")).startswith("#"):
        target: Any = root
        for step in node["$ref"].split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        others.append(target)
    return [node, *(option for other in others for option in _options(other, root, depth + 1))]


def _is_whole(option: Schema) -> bool:
    """Whether decoding writes a whole number without a point."""
    return "integer" in option.get("type", ()) or "enum" in option or "const" in option


def _order_keys(value: Any, node: Any, root: Schema) -> Any:
    options = _options(node, root)
    if isinstance(value, list):
        items = next((option["items"] for option in options if "items" in option), None)
        return [_order_keys(item, items, root) for item in value]
    if isinstance(value, float) and value.is_integer() and any(map(_is_whole, options)):
        return int(value)  # as pandas gives it, where a column has gaps
    if not isinstance(value, dict):
        return value
    named = [option["properties"] for option in options if "properties" in option]
    whole = next((properties for properties in named if value.keys() <= properties.keys()), None)
    known = whole or {key: part for properties in named for key, part in properties.items()}
    keys = [*(key for key in known if key in value), *sorted(value.keys() - known.keys())]
    others = next((option["additionalProperties"] for option in options if "additionalProperties" in option), None)
    return {key: _order_keys(value[key], known.get(key, others), root) for key in keys}
