"""Greedy decoding in which each row stops by itself."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from batchicl.protocol import Query
from batchicl.task import structured
from batchicl.wrappers.lm import TaskLM
from batchicl.wrappers.text.layout import SEPARATOR


class Decoded(NamedTuple):
    text: str
    finished: bool
    """Whether it ended by itself, and not for want of room."""
    confidence: float
    """The LM's probability of its tokens."""
    answer: Any
    """The text; or under a schema the object, which is None unless it is finished."""


def decode(
    lm: TaskLM, next_token_scores: Callable[[Sequence[Query]], Tensor], max_new_tokens: int, texts: Sequence[Query]
) -> list[Decoded]:
    stops = _Stops(lm)
    active = rows = [_Row(lm, text, max_new_tokens) for text in texts]
    while active:
        scores = next_token_scores([row.query for row in active]).softmax(-1)
        probabilities, likeliest = (part.tolist() for part in scores.max(-1))
        for at, row in enumerate(active):
            token = row.grammar.take(likeliest[at], scores[at]) if row.grammar else likeliest[at]
            row.confidence *= probabilities[at] if token == likeliest[at] else float(scores[at, token])
            row.add(token, stops)
        active = [row for row in active if row.query.trails is not None]
    return [row.result(stops) for row in rows]


class _Stops:
    def __init__(self, lm: TaskLM) -> None:
        prompter, self.tokenizer = lm.prompter, lm.prompter.tokenizer
        self.ids = lm.engine.backbone.eos_ids | {self.tokenizer.eos_id}
        if self.tokenizer.is_control(prompter.answers.terminator):  # a chat's end of turn, which need not be an EOS
            self.ids.add(prompter.answers.terminator)
        # The shortest break after an answer that no example's answer contains.
        breaks = ("\n", SEPARATOR, SEPARATOR + prompter.layout.lead.rstrip(" "))
        self.separator = next((text for text in breaks if not any(text in own for own in prompter.task.answers)), None)
        self.ending = prompter.task.template.ending.rstrip()


class _Row:
    def __init__(self, lm: TaskLM, text: Query, max_new_tokens: int) -> None:
        self.query = Query(text.fields, room=min(max_new_tokens, lm.prompter.room_after(text.fields)), trails={})
        self.grammar = lm.prompter.grammar and lm.prompter.grammar.fresh()
        self.confidence, self.finished = 1.0, False

    def add(self, token: int, stops: _Stops) -> None:
        query = self.query
        query.runs_this_step = 0
        if self.grammar:
            query.generated += (token,)
            ended, self.finished = self.grammar.stopped, self.grammar.whole
        elif token in stops.ids:
            ended = self.finished = True
        else:
            query.generated += (token,)
            ended = self.finished = bool(stops.separator and stops.separator in stops.tokenizer.decode(query.generated))
        if ended or len(query.generated) >= query.room:
            for trail in (query.trails or {}).values():
                trail.tape = None  # which refers back to it, and would outlive the call
            query.trails = None

    def result(self, stops: _Stops) -> Decoded:
        text = stops.tokenizer.decode(self.query.generated)
        if self.grammar:
            answer = structured.parsed(text) if self.finished else None
            return Decoded(text.strip(), answer is not None, self.confidence, answer)
        text = text.partition(stops.separator)[0] if stops.separator else text
        text = text.rstrip().removesuffix(stops.ending).strip()
        return Decoded(text, self.finished, self.confidence, text)
