"""Keys for stored results."""

import hashlib
import json
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

# Enough that a chance match among a million rows is rare, and far too little to hold a text.
ROW_DIGITS = 12


def digest_of(*data: Any) -> str:
    """Of JSON data."""
    return hashlib.sha256(json.dumps(data, default=_as_data).encode()).hexdigest()[:24]


def row_digest(fields: Iterable[str]) -> str:
    """The same for copies of a text that differ in case, spacing or the order of the fields. Saves hold it."""
    return digest_of(sorted(" ".join(field.casefold().split()) for field in fields))[:ROW_DIGITS]


def text_digest(fields: Iterable[str]) -> str:
    """Likewise, but the fields' order counts, as a premise and a hypothesis need."""
    return digest_of([" ".join(field.casefold().split()) for field in fields])[:ROW_DIGITS]


def text_number(fields: Iterable[str]) -> int:
    """Give `text_digest` as a number, which sorts texts as if at random. Saves hold it."""
    return int(text_digest(fields), 16)


@cache
def package_digest() -> str:
    """Of the code and the shipped weights, so that no stored result outlives a change to either."""
    files = sorted(path for path in Path(__file__).parents[1].rglob("*") if path.suffix in (".py", ".safetensors"))
    return digest_of([hashlib.sha256(path.read_bytes()).hexdigest() for path in files])


def _as_data(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else str(value)
