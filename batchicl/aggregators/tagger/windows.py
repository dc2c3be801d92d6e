"""A text as overlapping windows of words, and the features of those words: their latents, terms and shapes.

"Shape" has two meanings here. `_shape` gives a word's pattern of characters, such as "Xx", which is one of the probes'
terms. `Window.shapes` gives two punctuation flags for each word, which go to the boundary network.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import normalize

from batchicl.aggregators.lm_helpers import layer_at
from batchicl.protocol import LM
from batchicl.task.spelling import compose
from batchicl.utils.hashing import digest_of

# Latents are read at these shares of the LM's depth. Earlier ones did worse, and a pass stops at the last.
DEPTHS = (0.5, 0.6, 0.7, 0.8)
# `Window.shapes` has this many punctuation flags for each word.
SHAPES = 2
# `Window.words` has this many neighbours on each side of the window's own words.
MARGIN = 2

# The remaining constants are rough choices, not tuned.
# A window has at most this many bytes. No token is less than a byte, so it fits any LM with as many positions.
MAX_WINDOW_BYTES = 1_200
# In an LM with fewer positions, this many are left for the tokens that come before the text.
RESERVED_POSITIONS = 16
# Up to this share of a window repeats the words before it, as their context.
CONTEXT_SHARE = 0.2
# A word is cut to this many characters.
MAX_WORD_CHARACTERS = 40
# In a small window, a word is cut to `window bytes // WINDOW_BYTES_PER_CHARACTER` characters. A window must hold three
# words (the one before, the word itself and the one after), and a character takes up to 4 bytes, which makes 3 * 4.
WINDOW_BYTES_PER_CHARACTER = 12


@dataclass(frozen=True)
class Window:
    """A window holds some words to tag. Before them come words that are only context, and after them one more."""

    pieces: tuple[str, ...]
    """A piece is a word with the space or line break before it. The last is the next word, or a final line break."""
    context: int
    """The context is this many of the first pieces, which are read but not tagged."""
    first: int
    """The window's first own word has this number in the whole text."""

    def __len__(self) -> int:
        """Return the number of the window's own words."""
        return len(self.pieces) - self.context - 1

    @property
    def latent_rows(self) -> int:
        """`latents_of` gives this many rows for the window: its own words, and one on each side."""
        return len(self) + 2

    @cached_property
    def words(self) -> list[str]:
        """The words are the window's own, with two more on each side. A word that was not read is empty."""
        return ["", "", *map(str.strip, self.pieces), ""][self.context :]

    @cached_property
    def terms(self) -> list[list[str]]:
        """Each own word has terms for its own and its neighbours' spellings (w), shapes (s) and pairs of shapes (p)."""
        spellings = [word.lower() for word in self.words]
        shapes = list(map(_shape, self.words))
        return [
            [f"w{step} {spellings[at + step]}" for step in (-1, 0, 1)]
            + [f"s{step} {shapes[at + step]}" for step in (-2, -1, 0, 1, 2)]
            + [f"p{step} {shapes[at + step]} {shapes[at + step + 1]}" for step in (-1, 0)]
            for at in range(MARGIN, MARGIN + len(self))
        ]

    @property
    def shapes(self) -> Tensor:
        """The punctuation flags [words, SHAPES] tell whether each own word is a sign, and whether it ends a clause.

        They go to the network, which serves all tasks. Case is left out, since it misleads across tasks.
        """
        rows = [[not word[:1].isalnum(), word in ",.;:!?"] for word in self.words[MARGIN:-MARGIN]]
        return torch.tensor(rows, dtype=torch.float32)


def windows_of(text: str, edges: Sequence[tuple[int, int]], positions: int) -> list[Window]:
    """Cut a text into windows that fit an LM of so many `positions`. `edges` are the start and end of each word."""
    budget = min(MAX_WINDOW_BYTES, positions - RESERVED_POSITIONS)
    pieces = _pieces(text, edges, longest=min(MAX_WORD_CHARACTERS, budget // WINDOW_BYTES_PER_CHARACTER))
    word_count = len(pieces)
    pieces.append("\n")  # this stands for the word after the last
    bytes_before = [0, *accumulate(len(piece.encode()) for piece in pieces)]

    # A window's context runs from `start`, and its own words from `first` to `end`.
    windows = []
    start = 0
    first = 0
    while first < word_count:
        while start < first - 1 and bytes_before[first] - bytes_before[start] > CONTEXT_SHARE * budget:
            start += 1
        end = first + 1
        while end < word_count and bytes_before[end + 2] - bytes_before[start] <= budget:
            end += 1
        windows.append(Window(tuple(pieces[start : end + 1]), context=first - start, first=first))
        first = end
    return windows


def latents_of(lm: LM, windows: Sequence[Window]) -> Tensor:
    """Return unit latents [rows, depths, hidden] for all the windows in turn.

    A window has a row for the word before it, for each of its own words, and for the word after it. At the start of a
    text, the first of those rows is zeros.
    """
    layers = tuple(layer_at(share, lm.depth) for share in DEPTHS)
    # A row is given by the number of its window, and the number of its piece there, which is -1 before a text.
    rows = [
        (number, piece)
        for number, window in enumerate(windows)
        for piece in range(window.context - 1, len(window.pieces))
    ]

    def compute(missing: list[int]) -> tuple[Tensor]:
        return (_run_rows(lm, windows, [rows[row] for row in missing], layers),)

    digests = [digest_of(window.pieces, layers) for window in windows]
    return lm.cached([("word", digests[number], piece) for number, piece in rows], compute, bare=True)[0]


def _run_rows(lm: LM, windows: Sequence[Window], rows: list[tuple[int, int]], layers: tuple[int, ...]) -> Tensor:
    """Run the LM once on each window that the rows name, and return those rows' latents."""
    pieces_by_window: dict[int, list[int]] = {}
    for number, piece in rows:
        pieces_by_window.setdefault(number, []).append(piece)
    texts = []
    last_characters = []
    for number, wanted in pieces_by_window.items():
        pieces = windows[number].pieces
        starts = [0, *accumulate(map(len, pieces))]
        texts.append("".join(pieces))
        last_characters.append([max(starts[piece + 1] - 1, 0) for piece in wanted])
    latents = normalize(lm.latents_at(texts, last_characters, layers), dim=-1)
    is_word = latents.new_tensor([piece >= 0 for _, piece in rows])
    return latents * is_word[:, None, None]


def _pieces(text: str, edges: Sequence[tuple[int, int]], longest: int) -> list[str]:
    """Return each word with its separator, so that line ends, runs of spaces and the form of accents do not matter."""
    pieces: list[str] = []
    previous_end = 0
    for start, end in edges:
        gap = text[previous_end:start]
        if not pieces:
            separator = " "
        elif "\n" in gap or "\r" in gap:
            separator = "\n"
        else:
            separator = " " if gap else ""
        word = compose(text[start:end]).replace("\N{SOFT HYPHEN}", "")
        pieces.append(separator + word[:longest])
        previous_end = end
    return pieces


@lru_cache(maxsize=2**14)
def _shape(word: str) -> str:
    """Return a word's kinds of character, with repeats merged: "Xx" for "Paris", and "d" for "1984"."""
    return re.sub(r"(.)\1+", r"\1", "".join(map(_kind_of, word)))


def _kind_of(character: str) -> str:
    if character.isupper():
        return "X"
    if character.isalpha():
        return "x"
    if character.isdigit():
        return "d"
    return character
