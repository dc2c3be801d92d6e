"""A prompt as tokens, split where it may be cached."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from batchicl.wrappers.text.tokenizer import Tokens


@dataclass(eq=False)
class DecodeState:
    """A decode state holds what a row keeps from one step of decoding to the next."""

    prompt: "TokenRow | None" = None
    """The prompt is tokenised once, and kept without the generated tokens."""
    length: int = 0
    """This many of the row's tokens have been run."""
    spans: list[Any] = field(default_factory=list)
    """The packed route keeps those tokens' keys and values here, as `Stretch` objects."""
    latents: Tensor | None = None
    """These latents have been read so far."""
    written: Tensor | None = None
    """These values were written in the last step. The spans are void if they change."""


@dataclass
class TokenRow:
    """A row is one prompt's tokens. Only its head and its block are shared between rows and cached."""

    head: Tokens
    """The head starts all of a task's prompts, and holds the instruction."""
    block: Tokens
    """The block follows the head, and holds the examples."""
    tokens: Tokens
    """The remaining tokens are the row's own."""
    query: int = 0
    """The number of the row's query picks its values from a write."""
    decode_state: DecodeState | None = None
    pooled: int = 1
    """This many of the prompt's final tokens belong to the query, and are pooled."""
    fields: tuple[range, ...] = ()
    """If fields are read, these ranges locate their tokens, counting back from the prompt's last, which is 0."""

    @property
    def prefix(self) -> Tokens:
        return self.head + self.block

    def __len__(self) -> int:
        return len(self.head) + len(self.block) + len(self.tokens)
