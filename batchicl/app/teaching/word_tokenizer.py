"""Tokenising many texts quickly, by asking the tokenizer only once about each word."""

import re
from array import array
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from tokenizers import Tokenizer

# The remembered words are forgotten once they and their tokens take about this many bytes. It is a rough choice.
KEPT_BYTES = 32 * 2**20
# Python spends about this many bytes on an entry, beside its content.
BYTES_AN_ENTRY = 150
# This word stands between texts, and has this token. No text has the one, and no tokenizer the other.
_BOUNDARY = "\n"
_BOUNDARY_TOKEN = 2**32 - 1
# A vocabulary writes a space as one of these characters. Few tokens have one after another character.
_INNER_SPACE = re.compile("[^Ġ▁ ][Ġ▁ ]")
# Such a token spans two words, unless that other character is white space too, or only a part of a character.
_SPANS_WORDS = re.compile(r"[^\s\ufffd] ")
# A tokenizer that treats the start of a text apart gives these words other tokens together than one by one.
_TRIAL_WORDS = ("it", "isn't", "12.50", "(café)", "-", "東京", "ok?")


class WordTokenizer:
    """This tokenizer gives the tokens of the one that it wraps, and remembers those of the words that it has seen."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._forget()

    def __reduce__(self) -> tuple[type, tuple[Tokenizer]]:
        return type(self), (self.tokenizer,)  # a copy must not carry the user's words

    def __call__(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the tokens of all the texts, one text after another, and the number [texts] that each has.

        A text's words must be parted by single spaces. It is tokenised with a space before it.
        """
        if self._bytes > KEPT_BYTES:
            self._forget()
        known = self._known  # another thread may forget meanwhile
        if self._goes_by_words:
            pieces = f" {_BOUNDARY} ".join(texts).split(" ")
        else:
            pieces = [piece for text in texts for piece in (_BOUNDARY, text)][1:]
        pieces.append(_BOUNDARY)

        new = list(set(pieces).difference(known))
        for piece, ids in zip(new, self._encode(new), strict=True):
            known[piece] = array("I", ids).tobytes()
            self._bytes += BYTES_AN_ENTRY + len(piece) + len(known[piece])
        tokens = np.frombuffer(b"".join(map(known.__getitem__, pieces)), np.uint32)
        is_boundary = tokens == _BOUNDARY_TOKEN
        return tokens[~is_boundary], np.diff(np.flatnonzero(is_boundary), prepend=-1) - 1

    @cached_property
    def _goes_by_words(self) -> bool:
        """This is true if a text's tokens are those of its words. Otherwise each whole text counts as one word."""
        (together,) = self._encode([" ".join(_TRIAL_WORDS)])
        one_by_one = [token for tokens in self._encode(_TRIAL_WORDS) for token in tokens]
        suspects = [[number] for token, number in self.tokenizer.get_vocab().items() if _INNER_SPACE.search(token)]
        return together == one_by_one and not any(map(_SPANS_WORDS.search, self.tokenizer.decode_batch(suspects)))

    def _encode(self, pieces: Sequence[str]) -> list[list[int]]:
        spaced = [f" {piece}" for piece in pieces]
        return [each.ids for each in self.tokenizer.encode_batch_fast(spaced, add_special_tokens=False)]

    def _forget(self) -> None:
        self._known = {_BOUNDARY: array("I", [_BOUNDARY_TOKEN]).tobytes()}
        self._bytes = 0
