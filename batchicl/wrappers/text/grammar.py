"""Keeps one answer within a schema, token by token."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchicl.task import structured
from batchicl.wrappers.text.tokenizer import TextTokenizer


class Grammar:
    """An llguidance matcher that constrains the decoding of one answer to a JSON schema."""

    def __init__(self, matcher: Any, vocabulary: int) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary

    @classmethod
    def of(cls, schema: structured.Schema, tokenizer: TextTokenizer) -> "Grammar":
        from llguidance import LLMatcher

        matcher = LLMatcher(tokenizer.for_grammars, structured.grammar(schema), log_level=0)
        if matcher.is_error():
            raise ValueError(f"This schema is not supported: {matcher.get_error().splitlines()[0]}")
        return cls(matcher, tokenizer.for_grammars.vocab_size)

    def fresh(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._vocabulary)

    @property
    def stopped(self) -> bool:
        return self._matcher.is_stopped()

    @property
    def whole(self) -> bool:
        return self._matcher.is_accepting() and not self._matcher.is_error()

    @property
    def error(self) -> str | None:
        return self._matcher.get_error().splitlines()[0] if self._matcher.is_error() else None

    def take(self, likeliest: int, scores: Tensor) -> int:
        """Consume and return the best allowed token. A mask is computed only if the likeliest is not allowed."""
        token = likeliest
        if token >= self._vocabulary or not self._matcher.validate_tokens([token]):
            allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(scores)].nonzero()[0]
            token = int(allowed[scores.cpu()[torch.from_numpy(allowed)].argmax()]) if len(allowed) else 0
        self._matcher.consume_token(token)
        return token
