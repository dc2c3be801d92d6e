"""Greedy decoding in which each row stops by itself."""

from collections.abc import Callable, Sequence

from torch import Tensor

from batchicl.protocol import Query
from batchicl.wrappers.lm import TaskLM
from batchicl.wrappers.text.layout import SEPARATOR


def decode(
    lm: TaskLM, next_token_scores: Callable[[Sequence[Query]], Tensor], max_new_tokens: int, texts: Sequence[Query]
) -> list[str]:
    prompter, tokenizer = lm.prompter, lm.prompter.tokenizer
    stop_ids = lm.engine.backbone.eos_ids | {tokenizer.eos_id}
    if tokenizer.is_control(prompter.answers.terminator):  # a chat's end of turn, which need not be an EOS
        stop_ids.add(prompter.answers.terminator)
    separator = _separator(lm)
    queries = [Query(text.fields, trails={}) for text in texts]
    limits = {query: min(max_new_tokens, prompter.room_after(query.fields)) for query in queries}

    active = queries
    while active:
        chosen = next_token_scores(active).argmax(-1).tolist()
        unfinished = []
        for query, token in zip(active, chosen, strict=True):
            query.runs_this_step = 0
            if token in stop_ids:
                continue
            query.generated += (token,)
            separated = separator and separator in tokenizer.decode(query.generated)
            if not separated and len(query.generated) < limits[query]:
                unfinished.append(query)
        active = unfinished

    answers = [tokenizer.decode(query.generated) for query in queries]
    answers = [answer.partition(separator)[0] if separator else answer for answer in answers]
    return [answer.rstrip().removesuffix(prompter.task.template.ending.rstrip()).strip() for answer in answers]


def _separator(lm: TaskLM) -> str | None:
    """The shortest break after an answer that no example's answer contains."""
    breaks = ("\n", SEPARATOR, SEPARATOR + lm.prompter.layout.lead.rstrip(" "))
    return next((text for text in breaks if not any(text in answer for answer in lm.prompter.task.answers)), None)
