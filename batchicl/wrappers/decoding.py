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
LOOP_TOKENS, LONGEST_LOOP = 256, 64


class _Decoded(NamedTuple):
    """The result of decoding one query."""

    text: str
    finished: bool
    """Whether it ended by itself, and not for want of room."""
    confidence: float
    """The LM's probability of its tokens."""
    answer: Any
    """The text or, under a schema, the parsed object, which is None unless decoding finished."""
    error: str | None = None
    """Why there is no answer, unless that is for want of room."""


def decode(
    lm: TaskLM,
    next_token_scores: Callable[[Sequence[Query]], Tensor],
    reserved: int,
    max_new_tokens: int | None,
    texts: Sequence[Fields],
) -> Predictions:
    """Decode greedily. Prompts reserve `reserved` tokens; an answer may fill the window, up to `max_new_tokens`."""
    stops = _Stops(lm)
    active = rows = [_Row(lm, text, reserved, max_new_tokens) for text in texts]
    while active:
        scores = next_token_scores([row.query for row in active]).softmax(-1)
        probabilities, likeliest = (part.tolist() for part in scores.max(-1))
        for at, row in enumerate(active):
            token = row.grammar.take(likeliest[at], scores[at]) if row.grammar else likeliest[at]
            row.confidence *= probabilities[at] if token == likeliest[at] else float(scores[at, token])
            row.add(token, stops)
        active = [row for row in active if row.query.decode_states is not None]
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
    """The tokens, strings and limits that end an answer."""

    def __init__(self, lm: TaskLM) -> None:
        prompter = lm.prompter
        self.tokenizer = lm.prompter.tokenizer
        self.ids = lm.engine.backbone.eos_ids | {self.tokenizer.eos_id}
        if self.tokenizer.is_control(prompter.answers.terminator):  # a chat's end of turn, which need not be an EOS
            self.ids.add(prompter.answers.terminator)
        # The shortest break after an answer that no example's answer contains.
        breaks = ("\n", SEPARATOR, SEPARATOR + prompter.layout.lead.rstrip(" "))
        answers = prompter.task.answers
        self.separator = next((text for text in breaks if not any(text in answer for answer in answers)), None)
        self.ending = prompter.task.template.ending.rstrip()
        self.window = prompter.window
        self.schema = prompter.task.schema


class _Row:
    """One query's progress through decoding."""

    def __init__(self, lm: TaskLM, text: Fields, reserved: int, max_new_tokens: int | None) -> None:
        room = lm.prompter.room_after(text)
        self.query = Query(text, room=min(reserved, room), decode_states={})
        self.limit = min(max_new_tokens or room, room)
        self.watches_for_loops = max_new_tokens is None
        self.grammar = lm.prompter.grammar and lm.prompter.grammar.fresh()
        self.confidence = 1.0
        self.finished = False

    def add(self, token: int, stops: _Stops) -> None:
        query = self.query
        query.runs_this_step = 0
        if self.grammar:
            query.generated += (token,)
            ended = self.grammar.stopped
            self.finished = self.grammar.whole
        elif token in stops.ids:
            ended = self.finished = True
        else:
            query.generated += (token,)
            ended = self.finished = bool(stops.separator and stops.separator in stops.tokenizer.decode(query.generated))
        if len(query.generated) == 1:  # only now are its prompts known
            prompts = [len(state.prompt) for state in (query.decode_states or {}).values() if state.prompt]
            self.limit = min(self.limit, max(query.room, stops.window - SPARE_TOKENS - max(prompts, default=0)))
        if ended or len(query.generated) >= self.limit or (self.watches_for_loops and _is_loop(query.generated)):
            query.decode_states = None

    def result(self, stops: _Stops) -> _Decoded:
        text = stops.tokenizer.decode(self.query.generated)
        if self.grammar:
            answer = structured.parse_object(text) if self.finished else None
            error = self.grammar.error
            if error:
                error = f"Decoding under the schema failed: {error}"
            elif self.finished and answer is None:
                error = "The answer has a number that JSON cannot hold."
            elif self.finished and (misfit := next(structured.misfits([answer], stops.schema or {}), None)):
                error = f"The answer {misfit[1]}"
            return _Decoded(
                text.strip(), self.finished and not error, self.confidence, None if error else answer, error
            )
        text = text.partition(stops.separator)[0] if stops.separator else text
        text = text.rstrip().removesuffix(stops.ending).strip()
        return _Decoded(text, self.finished, self.confidence, text)


def _is_loop(tokens: Sequence[int]) -> bool:
    last = tokens[-LOOP_TOKENS:]
    return len(last) == LOOP_TOKENS and any(last[period:] == last[:-period] for period in range(1, LONGEST_LOOP + 1))
