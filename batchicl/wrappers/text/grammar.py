"""Constrained decoding, which keeps one answer within a JSON schema, token by token."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchicl.task import structured
from batchicl.wrappers.text.tokenizer import TextTokenizer


class Grammar:
    """A grammar wraps an llguidance matcher, which constrains the decoding of one answer to a JSON schema."""

    def __init__(self, matcher: Any, vocabulary: int) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary

    @classmethod
    def of(cls, schema: structured.Schema, tokenizer: TextTokenizer) -> "Grammar":
        """Compile a schema for a tokenizer. Raise if llguidance does not support the schema."""
        from llguidance import LLMatcher

        matcher = LLMatcher(tokenizer.for_grammars, structured.grammar(schema), log_level=0)
        if matcher.is_error():
            raise ValueError(f"This schema is not supported: {matcher.get_error().splitlines()[0]}")
        return cls(matcher, tokenizer.for_grammars.vocab_size)

    def fresh(self) -> "Grammar":
        """Return a copy with its own state, for decoding one answer."""
        return Grammar(self._matcher.deep_copy(), self._vocabulary)

    @property
    def stopped(self) -> bool:
        """This is true once no more tokens can follow, because the answer is complete or has failed."""
        return self._matcher.is_stopped()

    @property
    def whole(self) -> bool:
        """This is true if the tokens so far make a complete answer."""
        return self._matcher.is_accepting() and not self._matcher.is_error()

    @property
    def error(self) -> str | None:
        """This is the first line of the matcher's error, or None if it has not failed."""
        return self._matcher.get_error().splitlines()[0] if self._matcher.is_error() else None

    def take(self, likeliest: int, scores: Tensor) -> int:
        """Consume and return the best allowed token. A mask is computed only if the likeliest is not allowed."""
        is_allowed = likeliest < self._vocabulary and self._matcher.validate_tokens([likeliest])
        token = likeliest if is_allowed else self._best_allowed(scores)
        self._matcher.consume_token(token)
        return token

    def _best_allowed(self, scores: Tensor) -> int:
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(scores)]
        allowed = mask.nonzero()[0]
        if not len(allowed):
            return 0  # consuming a token that is not allowed stops the matcher with an error
        best = scores.cpu()[torch.from_numpy(allowed)].argmax()
        return int(allowed[best])
