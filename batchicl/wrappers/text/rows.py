"""A prompt as tokens, split where it may be cached."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from batchicl.wrappers.text.tokenizer import Tokens


@dataclass(eq=False)
class DecodeState:
    """What a row keeps from one step of decoding to the next."""

    prompt: "TokenRow | None" = None
    """The prompt, tokenised once, without the generated tokens."""
    length: int = 0
    spans: list[Any] = field(default_factory=list)
    latents: Tensor | None = None
    written: Tensor | None = None


@dataclass
class TokenRow:
    """One prompt: `head`, then `block`, then `tokens`. Only the first two are shared between rows and cached."""

    head: Tokens
    block: Tokens
    tokens: Tokens
    query: int = 0
    """Which of a write's values belong to this row."""
    decode_state: DecodeState | None = None
    pooled: int = 1
    """How many of the prompt's final tokens belong to the query, and are pooled."""
    fields: tuple[range, ...] = ()
    """If asked for: where each field's tokens are, counting back from the prompt's last, which is 0."""

    @property
    def prefix(self) -> Tokens:
        return self.head + self.block

    def __len__(self) -> int:
        return len(self.head) + len(self.block) + len(self.tokens)
