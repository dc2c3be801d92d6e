"""A task in the forms that the LM and an aggregator take."""

import warnings
from collections.abc import Container, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from batchicl.protocol import Examples, Query
from batchicl.task.inputs import format_list
from batchicl.task.kinds import indicator_matrix
from batchicl.task.prior import stated_shares
from batchicl.task.task import Task
from batchicl.task.template import Fields
from batchicl.task.unlabelled import to_read
from batchicl.wrappers.engine import Engine
from batchicl.wrappers.lm import TaskLM
from batchicl.wrappers.text.prompter import Prompter

MIN_NEW_TOKENS = 32


def lm_without_task(engine: Engine, fields: Sequence[str]) -> TaskLM:
    """Return an LM whose prompts have the default wording for these fields, and no examples or labels."""
    prompter = Prompter(engine.tokenizer, engine.backbone.window, engine.chat, Task.blank(fields), order=())
    return TaskLM(engine, prompter)


class BoundTask:
    """Making one runs no example through the LM.

    Attributes:
        lm, examples: What an aggregator is given, as in `protocol`.
        places: Where each of the task's examples is among those.
        room_to_answer: For generation, the tokens that an answer is expected to need at most.
    """

    def __init__(self, engine: Engine, support: Task, whole_texts: bool = True, accepted: Container[int] = ()) -> None:
        """`support` is from `Task.as_support`. Without `whole_texts`, an example must fit half the window.

        The `accepted` examples, such as a save's, are cut where any other would be refused.
        """
        self.task = support
        order = support.canonical_order()
        self.places: list[int] = np.argsort(order).tolist()
        prompter = Prompter(engine.tokenizer, engine.backbone.window, engine.chat, support, order)
        self.lm = TaskLM(engine, prompter)
        self._check_lengths(whole_texts, accepted)
        texts = [text for text, _ in prompter.shots]
        if whole_texts:
            texts = [tuple(value[: support.kind.max_characters] for value in support.texts[index]) for index in order]
        self.examples = self._examples(order, texts)
        answers = [] if support.classes else prompter.answers.ended([answer for _, answer in prompter.shots])
        self.room_to_answer = max(MIN_NEW_TOKENS, 3 * max(map(len, answers), default=0) // 2)

    def excerpts(self, texts: Any, new_tokens: int = 0) -> list[Query]:
        """As much of each text as fits the window. They are for training on, and never for answering."""
        texts = map(self.task.shared.without, self.task.read_texts(texts))
        return [Query(self.lm.prompter.cut(text, new_tokens)) for text in texts]

    def _check_lengths(self, whole_texts: bool, accepted: Container[int]) -> None:
        task = self.task
        prompter = self.lm.prompter
        rows = prompter.overlong
        limit = f"half of the model's {prompter.window:,} positions"
        if whole_texts:
            rows = [row for row, text in enumerate(task.texts) if max(map(len, text)) > task.kind.max_characters]
            limit = f"{task.kind.max_characters:,} characters"
        if new := [row for row in rows if row not in accepted]:
            raise ValueError(
                f"An example may take {limit}, and some are longer (index {format_list(new)}). Leave them out."
            )
        if rows:
            warnings.warn(f"Some saved examples are cut to {limit} (index {format_list(rows)}).", stacklevel=2)

    def _examples(self, order: Sequence[int], texts: Sequence[Fields]) -> Examples:
        task = self.task
        tensor = partial(torch.tensor, device=self.lm.device)
        rank_of = {index: rank for rank, index in enumerate(task.content_order())}
        text_ids = dict[Fields, int]()
        shares = stated_shares(task.prior, task.sizes())
        label_sets = None
        if task.kind.multilabel:
            label_sets = tensor(indicator_matrix([task.members[index] for index in order], range(len(task.classes))))
        summary = task.unlabelled_summary.for_classes(task.wordings) if task.unlabelled_summary else {}
        weights = self.lm.engine.backbone.block_weights
        # Only the mixture needs more than a few texts.
        seconds = task.reading_time if task.kind.has_classes and len(task.template.fields) == 1 else 0
        described = map(task.descriptions.get, task.classes, task.wordings)
        return Examples(
            queries=list(map(Query, texts)),
            targets=tensor(self.lm.prompter.targets(order)),
            weights=torch.ones(len(task), device=self.lm.device),
            text_ids=tensor([text_ids.setdefault(text, len(text_ids)) for text in texts]),
            ranks=tensor([rank_of[index] for index in order]),
            num_classes=len(task.classes) or None,
            class_queries=[Query((text,) * len(task.template.fields)) for text in described],
            unlabelled=list(map(Query, to_read(task.unlabelled, task.texts, seconds, weights))),
            off_topic=list(map(Query, task.off_topic)),
            prior="unlabelled" if task.prior == "unlabelled" else tensor(shares) if shares else None,
            label_sets=label_sets,
            answers=[task.answers[index] for index in order],
            wordings=task.wordings,
            unlabelled_summary={name: tensor(values) for name, values in summary.items()},
            spans=[task.spans[index] for index in order] if task.spans else (),
            class_ranks=tensor(task.class_ranks).float() if task.class_ranks else None,
            order_is_stated=bool(task.spec.label_order),
        )
