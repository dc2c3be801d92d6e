"""What a pass reads, writes and scores, for every row alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

from batchicl.protocol import Query, Read, Site, Write
from batchicl.wrappers.text.labels import LabelTrie
from batchicl.wrappers.text.rows import TokenRow
from batchicl.wrappers.text.tokenizer import Tokens


@dataclass(frozen=True)
class Plan:
    """The reads, writes and scores that a forward pass is asked for."""

    read: Read | None = None
    write: Write | None = None
    labels: LabelTrie | None = None
    next_token: bool = False
    generated: int = 0
    """How many of each row's final tokens were generated."""

    @property
    def taps(self) -> list[Read | Write]:
        """The read and the write, where set. Each needs hooks on the model."""
        return [hook for hook in (self.read, self.write) if hook]

    @property
    def scores(self) -> bool:
        return self.next_token or self.labels is not None

    @property
    def sees_generated(self) -> bool:
        return self.scores or bool(self.read and self.read.generated)

    @property
    def label_tokens(self) -> Tokens:
        return self.labels.tokens if self.labels else ()

    def length(self, row: TokenRow) -> int:
        """The number of positions that the row reaches, with its longest label."""
        return len(row) + (self.labels.longest - 1 if self.labels else 0)

    def check(self, queries: Sequence[Query], depth: int) -> None:
        if not (self.read or self.scores):
            raise ValueError("run needs read= or score=True.")
        for hook in self.taps:
            if not hook.layers or not all(0 <= layer < depth for layer in hook.layers):
                raise ValueError(f"Layers {list(hook.layers)} are out of range: blocks count 0 to {depth - 1}.")
            if hook.site not in get_args(Site):
                raise ValueError(f"site must be one of {get_args(Site)}, not {hook.site!r}.")
            if hook.last_tokens < 1:
                raise ValueError(f"last_tokens must be at least 1, not {hook.last_tokens}.")
        if self.read and self.read.fields and any(query.decode_states is not None for query in queries):
            raise ValueError("Fields cannot be read while decoding.")
        if len({len(query.generated) for query in queries}) > 1:
            raise ValueError("The queries of one run must have generated equally many tokens.")
        if write := self.write:
            if write.values.ndim != 4 or write.values.shape[:2] != (len(queries), len(write.layers)):
                raise ValueError(f"Written values must be [queries, layers, tokens, hidden], not {write.values.shape}.")
            if write.values.shape[2] > write.last_tokens + self.generated:
                raise ValueError("The written values cover more tokens than last_tokens and those generated.")
