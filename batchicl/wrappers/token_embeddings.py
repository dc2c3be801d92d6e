"""The LM's table of input embeddings, which describes a text with no pass of the LM."""

from collections.abc import Sequence

import numpy as np
import torch
from tokenizers import Tokenizer

from batchicl.wrappers.engine import Engine


class TokenEmbeddings:
    """This class gives the LM's tokens for a text, and the input embedding of each token."""

    def __init__(self, engine: Engine) -> None:
        self._tokenizer = engine.tokenizer
        self._backbone = engine.backbone

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the ids of each text's tokens, with no special tokens."""
        start = len(self._tokenizer.bos)
        return [list(tokens[start:]) for tokens in self._tokenizer.encode(texts)]

    @torch.no_grad()
    def look_up(self, tokens: Sequence[int] | np.ndarray) -> np.ndarray:
        """Return the embeddings [tokens, width] of these ids, in float32."""
        backbone = self._backbone
        layer = backbone.base.get_input_embeddings()
        # A tokenizer may have more tokens than the table has rows.
        ids = torch.as_tensor(tokens, dtype=torch.long).clamp_max(len(layer.weight) - 1).to(backbone.device)
        with backbone.borrowed():  # the layer is called, since its weights may be offloaded or adapted
            return layer(ids).float().cpu().numpy()

    def copy_tokenizer(self) -> Tokenizer:
        """Return a copy of the tokenizer that needs only the `tokenizers` library, and neither pads nor truncates."""
        backend = getattr(self._tokenizer.original, "backend_tokenizer", None)
        if backend is None:
            raise ValueError("A student needs a fast tokenizer, and this LM has none.")
        tokenizer = Tokenizer.from_str(backend.to_str())
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer
