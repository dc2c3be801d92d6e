"""What a pass reads, writes and scores, for every row alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

from batchicl.protocol import Query, Read, Site, Write
from batchicl.wrappers.text.labels import LabelTrie
from batchicl.wrappers.text.rows import TokenRow
from batchicl.wrappers.text.tokenizer import Tokens


def _check_tap(tap: Read | Write, depth: int) -> None:
    if not tap.layers or not all(0 <= layer < depth for layer in tap.layers):
        raise ValueError(f"Layers {list(tap.layers)} are out of range: blocks count 0 to {depth - 1}.")
    if tap.site not in get_args(Site):
        raise ValueError(f"site must be one of {get_args(Site)}, not {tap.site!r}.")
    if tap.last_tokens < 1:
        raise ValueError(f"last_tokens must be at least 1, not {tap.last_tokens}.")


@dataclass(frozen=True)
class Plan:
    """A plan holds the reads, writes and scores that a forward pass is asked for."""

    read: Read | None = None
    write: Write | None = None
    labels: LabelTrie | None = None
    next_token: bool = False
    generated: int = 0
    """This many of each row's final tokens were generated."""

    @property
    def taps(self) -> list[Read | Write]:
        """The taps are the plan's read and write, where it has them. Each needs hooks on the model."""
        return [tap for tap in (self.read, self.write) if tap]

    @property
    def scores(self) -> bool:
        """This is true if the pass needs the LM's logits, and so cannot stop early."""
        return self.next_token or self.labels is not None

    @property
    def sees_generated(self) -> bool:
        """This is true if generated tokens can affect the pass's results."""
        return self.scores or bool(self.read and self.read.generated)

    @property
    def label_tokens(self) -> Tokens:
        """These tokens are run after each prompt, so that every label can be scored."""
        return self.labels.tokens if self.labels else ()

    def length(self, row: TokenRow) -> int:
        """Return the number of positions that the row reaches, with its longest label."""
        return len(row) + (self.labels.longest - 1 if self.labels else 0)

    def _check_values(self, write: Write, queries: int) -> None:
        if write.values.ndim != 4 or write.values.shape[:2] != (queries, len(write.layers)):
            raise ValueError(f"Written values must be [queries, layers, tokens, hidden], not {write.values.shape}.")
        if write.values.shape[2] > write.last_tokens + self.generated:
            raise ValueError("The written values cover more tokens than last_tokens and those generated.")

    def check(self, queries: Sequence[Query], depth: int) -> None:
        """Raise if the plan does not suit these queries, or an LM with this many blocks."""
        if not (self.read or self.scores):
            raise ValueError("run needs read= or score=True.")
        for tap in self.taps:
            _check_tap(tap, depth)
        if self.read and self.read.fields and any(query.decode_states is not None for query in queries):
            raise ValueError("Fields cannot be read while decoding.")
        if len({len(query.generated) for query in queries}) > 1:
            raise ValueError("The queries of one run must have generated equally many tokens.")
        if self.write:
            self._check_values(self.write, len(queries))
