"""What a passage's words and place say of whether it is a greeting, a signature, a footer or a quoted reply."""

import math
import re
from functools import cache
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file
from scipy.sparse import csr_matrix

from batchicl.prediction.greetings import is_only_greeting
from batchicl.prediction.splitting import Split
from batchicl.task.sentences import Edges
from batchicl.utils import ngrams

WEIGHTS_FILE = Path(__file__).with_name("relevance.safetensors")
HASHED_TERMS = 2**15
# Only what a mail client writes counts: a mark on each quoted line, or one of these headings above all the rest.
_HEADINGS = (
    r"-{2,} ?(?i:Original Message) ?-{2,}",
    r"On (?=.*(?:\d:\d\d|\b(?:19|20)\d\d\b|@)).{1,200}(?<!\bI)(?<!\bwe)(?<!\byou) wrote:",
    r"From: .*\n(?:Sent|Date): .*\d.*\n(?:(?:To|Cc): .*\n)+Subject:.*",
)
# At the very start of a text, such a heading is the message's own.
_QUOTE = re.compile(rf"(?m)^>.*|(?<=\n)(?:{'|'.join(_HEADINGS)})$(?!\s*>)[\s\S]*")
# The line above a quote whose lines are each marked.
_ATTRIBUTION = re.compile(rf"(?m)^(?:{'|'.join(_HEADINGS)})$")

# A line that ends in a colon, a title between signs, a rule of dashes, or a field such as "Order: 1182".
_HEADING = re.compile(
    r"(?m)^(?:.{1,60}[:\uff1a]|[-=*_\[~]+ ?\w.{0,60}[-=*_\]~]|#+ .{1,60}|[^\w\n]{3,}|_{3,}|\w[\w ]{0,20}: .{1,30}) *$"
)


@cache
def relevance_weights() -> dict[str, np.ndarray]:
    """Of the regression on words, and of the reader's two networks. `benchmarks/fit_relevance.py` trains them."""
    return load_file(WEIGHTS_FILE)


def term_rows(texts: list[str]) -> csr_matrix:
    """[texts, hashed terms] Of words and of characters."""
    rows = ngrams.unit_rows(ngrams.counts(texts, ngrams.words)) + ngrams.unit_rows(
        ngrams.counts(texts, ngrams.characters)
    )
    return csr_matrix((rows.data, rows.indices % HASHED_TERMS, rows.indptr), (len(texts), HASHED_TERMS))


def word_odds(split: Split) -> np.ndarray:
    """[passages that are read alone] The log-odds that each is no English boilerplate, by its words alone."""
    weights = relevance_weights()
    texts = [split[at][split.field] for at in split.read_alone]
    return term_rows(texts) @ weights["words.weight"] + weights["words.bias"]


def in_headings(split: Split) -> np.ndarray:
    """[passages] Boolean."""
    starts = np.array([start for start, _ in split.spans])
    found = np.zeros(len(split), bool)
    for heading in _HEADING.finditer(split.value):
        found[slice(*np.searchsorted(starts, heading.span()))] = True
    return found


def find_quotes(text: str) -> list[Edges]:
    """Find the quoted parts that are beside the point. Under nothing but a greeting, the quote is the message."""
    quotes = [match.span() for match in _QUOTE.finditer(text)]
    if quotes and is_only_greeting(_ATTRIBUTION.sub("", _QUOTE.sub("", text))):
        return []
    return quotes


def layout_features(split: Split) -> np.ndarray:
    """[passages that are read alone, 12] Whether each is quoted, where it stands, and the logarithm of its length."""
    text = split.value
    quotes = find_quotes(text)
    quoted = bytearray(len(text) + 1)
    for start, end in quotes:
        quoted[start:end] = b"\1" * (end - start)
    first_break = text.find("\n")
    last_break = text.rfind("\n")
    rows = []
    for at in split.read_alone:
        start, end = split.spans[at]
        place = at == 0, at == len(split) - 1, at in split.guessed, at + 1 in split.guessed
        breaks = [split.gap(at).count("\n"), split.gap(at + 1).count("\n")]
        lines = [*(min(count, 2) for count in breaks), 0 <= first_break < start, last_break >= end]
        rows.append(
            [quoted[start], bool(quotes), *place, *lines, text[end - 1 : end] == "?", math.log(end - start + 5)]
        )
    return np.array(rows, np.float32)
