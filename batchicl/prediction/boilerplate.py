"""The evidence, in a passage's words and layout, that it is a greeting, a signature, a footer or a quoted reply."""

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
# The next three are rough choices, but the shipped weights were trained with them, so a change needs new weights.
# N-grams are hashed into this many columns.
HASHED_TERMS = 2**15
# Line breaks beside a passage are counted up to this many, which make a blank line.
MAX_LINE_BREAKS = 2
# This many characters are added to a passage's length, so that the logarithm is steady for very short passages.
LENGTH_OFFSET = 5
# This column of `layout_features` tells whether a passage is quoted.
QUOTED_COLUMN = 0

# Only what a mail client writes counts as a quote: a mark on each line, or one of these headers above all the rest.
_REPLY_HEADERS = (
    r"-{2,} ?(?i:Original Message) ?-{2,}",
    r"On (?=.*(?:\d:\d\d|\b(?:19|20)\d\d\b|@)).{1,200}(?<!\bI)(?<!\bwe)(?<!\byou) wrote:",
    r"From: .*\n(?:Sent|Date): .*\d.*\n(?:(?:To|Cc): .*\n)+Subject:.*",
)
_REPLY_HEADER = "|".join(_REPLY_HEADERS)
# A header must follow a line break, since at the very start of a text it is the message's own.
_QUOTE = re.compile(rf"(?m)^>.*|(?<=\n)(?:{_REPLY_HEADER})$(?!\s*>)[\s\S]*")
# This matches the header alone, as it stands above a quote whose lines are each marked.
_ATTRIBUTION = re.compile(rf"(?m)^(?:{_REPLY_HEADER})$")

_HEADING_FORMS = (
    r".{1,60}[:\uff1a]",  # a line that ends in a colon
    r"[-=*_\[~]+ ?\w.{0,60}[-=*_\]~]",  # a title between signs
    r"#+ .{1,60}",  # a Markdown heading
    r"[^\w\n]{3,}",  # a rule of dashes or other signs
    r"_{3,}",  # a rule of underscores
    r"\w[\w ]{0,20}: .{1,30}",  # a field, such as "Order: 1182"
)
_HEADING = re.compile(rf"(?m)^(?:{'|'.join(_HEADING_FORMS)}) *$")


@cache
def relevance_weights() -> dict[str, np.ndarray]:
    """Load the weights of the regression on words, and of the reader's two passage networks.

    `benchmarks/fit_relevance.py` trains them.
    """
    return load_file(WEIGHTS_FILE)


def term_rows(texts: list[str]) -> csr_matrix:
    """Return the regression's inputs [texts, hashed terms], which are n-grams of words and of characters."""
    of_words = ngrams.unit_rows(ngrams.counts(texts, ngrams.words))
    of_characters = ngrams.unit_rows(ngrams.counts(texts, ngrams.characters))
    rows = of_words + of_characters
    return csr_matrix((rows.data, rows.indices % HASHED_TERMS, rows.indptr), (len(texts), HASHED_TERMS))


def word_odds(split: Split) -> np.ndarray:
    """Return the log-odds, by its words alone, that each passage of `split.read_alone` is no English boilerplate."""
    weights = relevance_weights()
    texts = [split[at][split.field] for at in split.read_alone]
    return term_rows(texts) @ weights["words.weight"] + weights["words.bias"]


def in_headings(split: Split) -> np.ndarray:
    """Return whether each passage starts within a line that looks like a heading."""
    starts = np.array([start for start, _ in split.spans])
    is_heading = np.zeros(len(split), bool)
    for heading in _HEADING.finditer(split.value):
        first, stop = np.searchsorted(starts, heading.span())
        is_heading[first:stop] = True
    return is_heading


def find_quotes(text: str) -> list[Edges]:
    """Find the quoted parts that are beside the point. Under nothing but a greeting, the quote is the message."""
    quotes = [match.span() for match in _QUOTE.finditer(text)]
    if not quotes:
        return []
    own_words = _ATTRIBUTION.sub("", _QUOTE.sub("", text))
    return [] if is_only_greeting(own_words) else quotes


def layout_features(split: Split) -> np.ndarray:
    """Return 12 features for each passage of `split.read_alone`: whether it is quoted, where it stands, and its length.

    The shipped weights depend on the order of the columns.
    """
    text = split.value
    quotes = find_quotes(text)
    is_character_quoted = bytearray(len(text) + 1)
    for start, end in quotes:
        is_character_quoted[start:end] = b"\1" * (end - start)
    first_break = text.find("\n")
    last_break = text.rfind("\n")

    rows = []
    for at in split.read_alone:
        start, end = split.spans[at]
        rows.append(
            [
                is_character_quoted[start],  # the passage is quoted
                bool(quotes),  # the text has a quote
                at == 0,  # the passage is the first
                at == len(split) - 1,  # it is the last
                at in split.guessed,  # it starts within a sentence
                at + 1 in split.guessed,  # it ends within a sentence
                min(split.gap(at).count("\n"), MAX_LINE_BREAKS),  # the line breaks before it
                min(split.gap(at + 1).count("\n"), MAX_LINE_BREAKS),  # the line breaks after it
                0 <= first_break < start,  # it is below the first line
                last_break >= end,  # it is above the last line
                text[end - 1 : end] == "?",  # it is a question
                math.log(end - start + LENGTH_OFFSET),  # the logarithm of its length
            ]
        )
    return np.array(rows, np.float32)
