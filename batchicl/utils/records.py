"""JSON files, read and checked against a type."""

import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

Parsed = TypeVar("Parsed")


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from error


def validate(kind: type[Parsed], data: Any, source: Path | str) -> Parsed:
    """The JSON data as this type, or an error that names the first place where it is not."""
    try:
        return TypeAdapter(kind).validate_python(data)
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in first["loc"]).lstrip(".")
        problem = f"{place or 'its content'} is of the wrong kind"
        if first["type"] == "missing":
            problem = f"it lacks {place}"
        elif first["type"] == "value_error":
            problem = f"in {place}, {first['ctx']['error']}"
        raise ValueError(f"{source} is damaged: {problem}.") from None
