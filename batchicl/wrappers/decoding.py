"""Greedy decoding in which each row stops by itself."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from batchicl.prediction.predictions import Predictions
from batchicl.protocol import Query
from batchicl.task import structured
from batchicl.task.template import Fields
from batchicl.wrappers.lm import TaskLM
from batchicl.wrappers.text.layout import SEPARATOR
from batchicl.wrappers.text.prompter import SPARE_TOKENS

# Greedy decoding that has gone round in a circle for this many tokens would go on until the window is full.
LOOP_TOKENS = 256
# A circle may be this many tokens long, so that it is seen at least four times. Both are rough choices, not tuned.
LONGEST_LOOP = 64


class _Decoded(NamedTuple):
    """This is the result of decoding one query."""

    text: str
    finished: bool
    """This is true if the answer ended by itself, and not for want of room."""
    confidence: float
    """The confidence is the LM's probability of the answer's tokens."""
    answer: Any
    """The answer is the text or, under a schema, the parsed object, which is None unless decoding finished."""
    error: str | None = None
    """The error says why there is no answer, unless that is for want of room."""


def decode(
    lm: TaskLM,
    next_token_scores: Callable[[Sequence[Query]], Tensor],
    reserved: int,
    max_new_tokens: int | None,
    texts: Sequence[Fields],
) -> Predictions:
    """Decode greedily. Prompts reserve `reserved` tokens; an answer may fill the window, up to `max_new_tokens`."""
    stops = _Stops(lm)
    rows = [_Row(lm, text, reserved, max_new_tokens) for text in texts]
    active = rows
    while active:
        probabilities = next_token_scores([row.query for row in active]).softmax(-1)
        highest, likeliest = (part.tolist() for part in probabilities.max(-1))
        for at, row in enumerate(active):
            token = row.grammar.take(likeliest[at], probabilities[at]) if row.grammar else likeliest[at]
            row.confidence *= highest[at] if token == likeliest[at] else float(probabilities[at, token])
            row.add(token, stops)
        active = [row for row in active if row.is_active]
    results = [row.result(stops) for row in rows]
    return Predictions(
        np.zeros((len(rows), 0)),
        generated=np.fromiter((result.text for result in results), object),
        answers=np.fromiter((result.answer for result in results), object),
        finished=np.array([result.finished for result in results], bool),
        likelihood=np.array([result.confidence for result in results], float),
        errors={at: result.error for at, result in enumerate(results) if result.error},
    )


class _Stops:
    """This class holds the tokens, strings and limits that end an answer."""

    def __init__(self, lm: TaskLM) -> None:
        prompter = lm.prompter
        self.tokenizer = lm.prompter.tokenizer
        self.ids = lm.engine.backbone.eos_ids | {self.tokenizer.eos_id}
        if self.tokenizer.is_control(prompter.answers.terminator):  # a chat's end of turn, which need not be an EOS
            self.ids.add(prompter.answers.terminator)
        # The separator is the shortest break after an answer that no example's answer contains.
        breaks = ("\n", SEPARATOR, SEPARATOR + prompter.layout.lead.rstrip(" "))
        answers = prompter.task.answers
        self.separator = next((text for text in breaks if not any(text in answer for answer in answers)), None)
        self.ending = prompter.task.template.ending.rstrip()
        self.window = prompter.window
        self.schema = prompter.task.schema


class _Row:
    """A row holds one query's progress through decoding."""

    def __init__(self, lm: TaskLM, text: Fields, reserved: int, max_new_tokens: int | None) -> None:
        room = lm.prompter.room_after(text)
        self.query = Query(text, room=min(reserved, room), decode_states={})
        self.limit = min(max_new_tokens or room, room)
        self.watches_for_loops = max_new_tokens is None
        self.grammar = lm.prompter.grammar.fresh() if lm.prompter.grammar else None
        self.confidence = 1.0
        self.finished = False

    @property
    def is_active(self) -> bool:
        return self.query.decode_states is not None

    def add(self, token: int, stops: _Stops) -> None:
        """Take the next token, and stop the row if its answer has ended, has no more room, or is in a loop."""
        query = self.query
        query.runs_this_step = 0
        has_ended = self._append(token, stops)
        if len(query.generated) == 1:
            self._limit_to_window(stops.window)
        is_full = len(query.generated) >= self.limit
        if has_ended or is_full or (self.watches_for_loops and _is_loop(query.generated)):
            query.decode_states = None

    def _append(self, token: int, stops: _Stops) -> bool:
        """Append a token unless it is an EOS, and return whether the answer has ended."""
        query = self.query
        if self.grammar:
            query.generated += (token,)
            self.finished = self.grammar.whole
            return self.grammar.stopped
        if token in stops.ids:
            self.finished = True
        else:
            query.generated += (token,)
            self.finished = bool(stops.separator and stops.separator in stops.tokenizer.decode(query.generated))
        return self.finished

    def _limit_to_window(self, window: int) -> None:
        """Lower the limit to the room after the row's longest prompt, which is known only after the first step."""
        states = (self.query.decode_states or {}).values()
        longest_prompt = max((len(state.prompt) for state in states if state.prompt), default=0)
        room = max(self.query.room, window - SPARE_TOKENS - longest_prompt)
        self.limit = min(self.limit, room)

    def result(self, stops: _Stops) -> _Decoded:
        text = stops.tokenizer.decode(self.query.generated)
        if self.grammar:
            return self._structured_result(text, self.grammar.error, stops.schema or {})
        if stops.separator:
            text = text.partition(stops.separator)[0]
        text = text.rstrip().removesuffix(stops.ending).strip()
        return _Decoded(text, self.finished, self.confidence, text)

    def _structured_result(self, text: str, grammar_error: str | None, schema: structured.Schema) -> _Decoded:
        """Parse an answer that was decoded under a schema, and check it against that schema."""
        answer = structured.parse_object(text) if self.finished else None
        error = None
        if grammar_error:
            error = f"Decoding under the schema failed: {grammar_error}"
        elif self.finished:
            error = _why_invalid(answer, schema)
        if error:
            return _Decoded(text.strip(), False, self.confidence, None, error)
        return _Decoded(text.strip(), self.finished, self.confidence, answer)


def _why_invalid(answer: Any, schema: structured.Schema) -> str | None:
    """Return why a complete answer cannot be given, or None if it can. An answer of None could not be parsed."""
    if answer is None:
        return "The answer has a number that JSON cannot hold."
    misfit = next(structured.misfits([answer], schema), None)
    return f"The answer {misfit[1]}" if misfit else None


def _is_loop(tokens: Sequence[int]) -> bool:
    """Return whether the last `LOOP_TOKENS` tokens repeat with a period of at most `LONGEST_LOOP`."""
    last = tokens[-LOOP_TOKENS:]
    return len(last) == LOOP_TOKENS and any(last[period:] == last[:-period] for period in range(1, LONGEST_LOOP + 1))
