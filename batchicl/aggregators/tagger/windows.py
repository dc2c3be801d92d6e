"""A text as overlapping windows of words, and the features of those words."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate

import torch
from torch import Tensor

from batchicl.protocol import LM
from batchicl.task.spelling import compose
from batchicl.utils.hashing import digest_of

# The blocks that are read, as shares of the depth. Earlier ones did worse, and a pass stops at the last.
DEPTHS = (0.5, 0.6, 0.7, 0.8)
# No token is less than a byte, so a window of this many bytes fits any LM with as many positions.
MAX_WINDOW_BYTES = 1_200
CONTEXT_SHARE = 0.2
MAX_WORD_CHARACTERS = 40
SHAPES = 2


@dataclass(frozen=True)
class Window:
    """Some words, after those that are read only as their context, and before one more."""

    pieces: tuple[str, ...]
    """Each word with the space or line break before it. The last is the next word, or a final line break."""
    context: int
    first: int
    """The number, in the text, of its first word after the context."""

    def __len__(self) -> int:
        return len(self.pieces) - self.context - 1

    @cached_property
    def words(self) -> list[str]:
        """With the two before and the two after."""
        return ["", "", *map(str.strip, self.pieces), ""][self.context :]

    @cached_property
    def terms(self) -> list[list[str]]:
        """For each word: its own and its neighbours' spelling and shape."""
        lower = [word.lower() for word in self.words]
        shapes = list(map(_shape, self.words))
        return [
            [f"w{step} {lower[at + step]}" for step in (-1, 0, 1)]
            + [f"s{step} {shapes[at + step]}" for step in (-2, -1, 0, 1, 2)]
            + [f"p{step} {shapes[at + step]} {shapes[at + step + 1]}" for step in (-1, 0)]
            for at in range(2, 2 + len(self))
        ]

    @property
    def shapes(self) -> Tensor:
        """[words, SHAPES] Whether each is a sign, and ends a clause. Case misleads across tasks."""
        return torch.tensor(
            [[not word[:1].isalnum(), word in ",.;:!?"] for word in self.words[2:-2]], dtype=torch.float32
        )


def windows_of(text: str, edges: Sequence[tuple[int, int]], positions: int) -> list[Window]:
    """`edges` are those of the text's words. Line ends, runs of spaces and the form of accents make no difference."""
    budget = min(MAX_WINDOW_BYTES, positions - 16)
    gaps = (text[end:start] for (_, end), (start, _) in zip([(0, 0), *edges], edges, strict=False))
    spaces = ["\n" if re.search("[\r\n]", gap) else (" " if gap else "") for gap in gaps]
    longest = min(MAX_WORD_CHARACTERS, budget // 12)
    pieces = [
        space + compose(text[start:end]).replace("\N{SOFT HYPHEN}", "")[:longest]
        for space, (start, end) in zip([" ", *spaces[1:]], edges, strict=False)
    ]
    totals = [0, *accumulate(len(piece.encode()) for piece in [*pieces, "\n"])]
    windows = []
    start = 0
    first = 0
    while first < len(pieces):
        while start < first - 1 and totals[first] - totals[start] > CONTEXT_SHARE * budget:
            start += 1
        end = first + 1
        while end < len(pieces) and totals[end + 2] - totals[start] <= budget:
            end += 1
        windows.append(Window((*pieces[start:end], pieces[end] if end < len(pieces) else "\n"), first - start, first))
        first = end
    return windows


def latents_of(lm: LM, windows: Sequence[Window]) -> Tensor:
    """[rows, depths, hidden] For each window: the word before it (or zeros), its own words, and the word after it."""
    layers = tuple(max(round(share * lm.depth) - 1, 0) for share in DEPTHS)
    rows = [
        (number, at) for number, window in enumerate(windows) for at in range(window.context - 1, len(window.pieces))
    ]

    def compute(wanted: list[int]) -> tuple[Tensor]:
        ends = {
            number: [0, *accumulate(map(len, windows[number].pieces))] for number in {rows[row][0] for row in wanted}
        }
        places: dict[int, list[int]] = {}
        for number, at in map(rows.__getitem__, wanted):
            places.setdefault(number, []).append(max(ends[number][at + 1] - 1, 0))
        texts = ["".join(windows[number].pieces) for number in places]
        latents = torch.nn.functional.normalize(lm.latents_at(texts, list(places.values()), layers), dim=-1)
        return (latents * latents.new_tensor([rows[row][1] >= 0 for row in wanted])[:, None, None],)

    digests = [digest_of(window.pieces, layers) for window in windows]
    return lm.cached([("word", digests[number], at) for number, at in rows], compute, bare=True)[0]


@lru_cache(maxsize=2**14)
def _shape(word: str) -> str:
    kinds = ("X" if sign.isupper() else "x" if sign.isalpha() else "d" if sign.isdigit() else sign for sign in word)
    return re.sub(r"(.)\1+", r"\1", "".join(kinds))
