"""Keys for stored results."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

# Enough that a chance match among a million rows is rare, and far too little to hold a text.
ROW_DIGITS = 12


def digest_of(*data: Any) -> str:
    """Of JSON data."""
    return hashlib.sha256(json.dumps(data, default=_as_data).encode()).hexdigest()[:24]


def row_digest(fields: Iterable[str]) -> str:
    """The same for copies of a text that differ in case or spacing."""
    return digest_of(sorted(" ".join(field.casefold().split()) for field in fields))[:ROW_DIGITS]


def _as_data(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else str(value)
