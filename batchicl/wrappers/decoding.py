"""Greedy decoding in which each row stops by itself."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from batchicl.protocol import Query
from batchicl.wrappers.lm import TaskLM
from batchicl.wrappers.text.layout import SEPARATOR


class Decoded(NamedTuple):
    text: str
    finished: bool
    """Whether it ended by itself, and not for want of room."""
    confidence: float
    """The probability of its tokens."""


def decode(
    lm: TaskLM, next_token_scores: Callable[[Sequence[Query]], Tensor], max_new_tokens: int, texts: Sequence[Query]
) -> list[Decoded]:
    prompter, tokenizer = lm.prompter, lm.prompter.tokenizer
    stop_ids = lm.engine.backbone.eos_ids | {tokenizer.eos_id}
    if tokenizer.is_control(prompter.answers.terminator):  # a chat's end of turn, which need not be an EOS
        stop_ids.add(prompter.answers.terminator)
    separator = _separator(lm)
    queries = [
        Query(text.fields, room=min(max_new_tokens, prompter.room_after(text.fields)), trails={}) for text in texts
    ]
    confidence, cut = dict.fromkeys(queries, 1.0), set()

    active = queries
    while active:
        probabilities, chosen = (part.tolist() for part in next_token_scores(active).softmax(-1).max(-1))
        unfinished = []
        for query, token, probability in zip(active, chosen, probabilities, strict=True):
            query.runs_this_step = 0
            confidence[query] *= probability
            if token in stop_ids:
                continue
            query.generated += (token,)
            separated = separator and separator in tokenizer.decode(query.generated)
            if not separated:
                (unfinished.append if len(query.generated) < query.room else cut.add)(query)
        active = unfinished

    answers = [tokenizer.decode(query.generated) for query in queries]
    answers = [answer.partition(separator)[0] if separator else answer for answer in answers]
    answers = [answer.rstrip().removesuffix(prompter.task.template.ending.rstrip()).strip() for answer in answers]
    return [Decoded(text, query not in cut, confidence[query]) for text, query in zip(answers, queries, strict=True)]


def _separator(lm: TaskLM) -> str | None:
    """The shortest break after an answer that no example's answer contains."""
    breaks = ("\n", SEPARATOR, SEPARATOR + lm.prompter.layout.lead.rstrip(" "))
    return next((text for text in breaks if not any(text in answer for answer in lm.prompter.task.answers)), None)
