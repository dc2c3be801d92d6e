"""JSON files, read and checked against a type."""

import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

Parsed = TypeVar("Parsed")


class Record(BaseModel):
    """A record is the checked content of a JSON file, and cannot be changed."""

    model_config = ConfigDict(frozen=True)


def read_json(path: Path) -> Any:
    """Read a JSON file, or raise an error that names the file if it is damaged."""
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from error


def validate(kind: type[Parsed], data: Any, source: Path | str) -> Parsed:
    """Return JSON data as the type `kind`, or raise an error that names the `source` and the first wrong place."""
    try:
        return TypeAdapter(kind).validate_python(data)
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in first["loc"]).lstrip(".")
        if first["type"] == "missing":
            problem = f"it lacks {place}"
        elif first["type"] == "value_error":
            problem = f"in {place}, {first['ctx']['error']}"
        else:
            problem = f"{place or 'its content'} is of the wrong kind"
        raise ValueError(f"{source} is damaged: {problem}.") from None
