"""Digests that identify texts and key stored results. Saves hold some of them, so their values must not change."""

import hashlib
import json
from collections.abc import Iterable
from functools import cache
from json.encoder import encode_basestring_ascii
from pathlib import Path
from typing import Any

# A digest keeps this many hexadecimal digits of SHA-256. They make 96 bits, so a chance match is out of the question.
_DIGITS = 24
# A text's digest keeps this many: enough that a chance match among a million rows is rare, and far too few to hold
# the text.
ROW_DIGITS = 12


def digest_of(*data: Any) -> str:
    """Return a digest of JSON data. A set counts as a sorted list, and any other object as its string."""
    serialised = json.dumps(data, default=_as_data)
    return hashlib.sha256(serialised.encode()).hexdigest()[:_DIGITS]


def strings_digest(strings: Iterable[str]) -> str:
    """Return `digest_of` a list of strings, several times as quickly, for work on every row of a big file."""
    return hashlib.sha256(f"[{json_list(strings)}]".encode()).hexdigest()[:_DIGITS]


def json_list(strings: Iterable[str]) -> str:
    """Return what `json.dumps` makes of a list of strings, without its cost of setting up an encoder."""
    return f"[{', '.join(map(encode_basestring_ascii, strings))}]"


def row_digest(fields: Iterable[str]) -> str:
    """Return a digest of a text that ignores case, spacing and the order of its fields. Saves hold it."""
    return strings_digest(sorted(" ".join(field.casefold().split()) for field in fields))[:ROW_DIGITS]


def text_digest(fields: Iterable[str]) -> str:
    """Return a digest of a text that ignores case and spacing. The fields' order counts, as a premise's place does."""
    return strings_digest([" ".join(field.casefold().split()) for field in fields])[:ROW_DIGITS]


def text_number(fields: Iterable[str]) -> int:
    """Return `text_digest` as a number, which sorts texts as if at random. Saves hold it."""
    return int(text_digest(fields), 16)


@cache
def package_digest() -> str:
    """Return a digest of the code and the shipped weights, so that no stored result outlives a change to either."""
    files = sorted(path for path in Path(__file__).parents[1].rglob("*") if path.suffix in (".py", ".safetensors"))
    return digest_of([hashlib.sha256(path.read_bytes()).hexdigest() for path in files])


def _as_data(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else str(value)
