"""A task in the forms that the LM and an aggregator take."""

import warnings
from collections.abc import Container, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from batchicl.protocol import Examples, Query
from batchicl.task.indicators import indicator_matrix
from batchicl.task.inputs import format_list
from batchicl.task.prior import stated_shares
from batchicl.task.task import Task
from batchicl.task.template import Fields
from batchicl.task.unlabelled import to_read
from batchicl.wrappers.engine import Engine
from batchicl.wrappers.lm import TaskLM
from batchicl.wrappers.text.prompter import Prompter

# A prompt keeps room for a generated answer: this many times the tokens of the longest example's answer, and at least
# `MIN_NEW_TOKENS`. Both are rough choices, not tuned.
ANSWER_MARGIN = 1.5
MIN_NEW_TOKENS = 32


def lm_without_task(engine: Engine, fields: Sequence[str]) -> TaskLM:
    """Return an LM whose prompts have the default wording for these fields, and no examples or labels."""
    prompter = Prompter(engine.tokenizer, engine.backbone.window, engine.chat, Task.blank(fields), order=())
    return TaskLM(engine, prompter)


class BoundTask:
    """A bound task joins a task to an LM. Making one runs no example through the LM.

    Attributes:
        lm: The LM that an aggregator is given, as in `protocol`.
        examples: The examples that an aggregator is given, in canonical order.
        places: The index in `examples` of each of the task's examples.
        room_to_answer: For generation, the most tokens that an answer is expected to need.
    """

    def __init__(self, engine: Engine, support: Task, whole_texts: bool = True, accepted: Container[int] = ()) -> None:
        """Bind `support`, which comes from `Task.as_support`.

        Without `whole_texts`, an example must fit half the window. An example that is too long is refused, unless its
        index is in `accepted`, as those of a save are. It is then cut.
        """
        self.task = support
        order = support.canonical_order()
        self.places: list[int] = np.argsort(order).tolist()
        prompter = Prompter(engine.tokenizer, engine.backbone.window, engine.chat, support, order)
        self.lm = TaskLM(engine, prompter)
        self._check_lengths(whole_texts, accepted)
        if whole_texts:
            texts = [tuple(value[: support.kind.max_characters] for value in support.texts[index]) for index in order]
        else:
            texts = [text for text, _ in prompter.shots]
        self.examples = self._examples(order, texts)
        answers = [] if support.classes else prompter.answers.ended([answer for _, answer in prompter.shots])
        longest_answer = max(map(len, answers), default=0)
        self.room_to_answer = max(MIN_NEW_TOKENS, int(ANSWER_MARGIN * longest_answer))

    def excerpts(self, texts: Any, new_tokens: int = 0) -> list[Query]:
        """Return a query with as much of each text as fits the window. Use these for training, never for answering."""
        texts = map(self.task.shared.without, self.task.read_texts(texts))
        return [Query(self.lm.prompter.cut(text, new_tokens)) for text in texts]

    def _check_lengths(self, whole_texts: bool, accepted: Container[int]) -> None:
        """Refuse examples that are too long, or only warn if all of them are `accepted`."""
        task = self.task
        prompter = self.lm.prompter
        if whole_texts:
            overlong = [row for row, text in enumerate(task.texts) if max(map(len, text)) > task.kind.max_characters]
            limit = f"{task.kind.max_characters:,} characters"
        else:
            overlong = prompter.overlong
            limit = f"half of the model's {prompter.window:,} positions"
        refused = [row for row in overlong if row not in accepted]
        if refused:
            raise ValueError(
                f"An example may take {limit}, and some are longer (index {format_list(refused)}). Leave them out."
            )
        if overlong:
            warnings.warn(f"Some saved examples are cut to {limit} (index {format_list(overlong)}).", stacklevel=2)

    def _examples(self, order: Sequence[int], texts: Sequence[Fields]) -> Examples:
        """Return the task's examples in `order`, with their tensors on the LM's device."""
        task = self.task
        tensor = partial(torch.tensor, device=self.lm.device)
        rank_of = {index: rank for rank, index in enumerate(task.content_order())}
        id_of_text = {text: number for number, text in enumerate(dict.fromkeys(texts))}
        origins = task.origins
        taught = tensor([origins[index].is_taught for index in order]) if task.has_taught_examples else None
        label_sets = None
        if task.kind.multilabel:
            label_sets = tensor(indicator_matrix([task.members[index] for index in order], range(len(task.classes))))
        summary = task.unlabelled_summary.for_classes(task.wordings) if task.unlabelled_summary else {}
        descriptions = map(task.descriptions.get, task.classes, task.wordings)  # the wording is the fallback
        return Examples(
            queries=list(map(Query, texts)),
            targets=tensor(self.lm.prompter.targets(order)),
            weights=tensor([origins[index].weight for index in order], dtype=torch.float32),
            text_ids=tensor([id_of_text[text] for text in texts]),
            ranks=tensor([rank_of[index] for index in order]),
            num_classes=len(task.classes) or None,
            class_queries=[Query((text,) * len(task.template.fields)) for text in descriptions],
            unlabelled=self._unlabelled_queries(),
            off_topic=list(map(Query, task.off_topic)),
            prior=self._prior(),
            label_sets=label_sets,
            answers=[task.answers[index] for index in order],
            wordings=task.wordings,
            unlabelled_summary={name: tensor(values) for name, values in summary.items()},
            spans=[task.spans[index] for index in order] if task.spans else (),
            class_ranks=tensor(task.class_ranks).float() if task.class_ranks else None,
            order_is_stated=bool(task.spec.label_order),
            taught=taught,
        )

    def _unlabelled_queries(self) -> list[Query]:
        """Return the unlabelled texts that the LM reads. Only the reader's mixture needs more than a few."""
        task = self.task
        suits_mixture = task.kind.has_classes and len(task.template.fields) == 1
        seconds = task.reading_time if suits_mixture else 0
        backbone = self.lm.engine.backbone
        texts = to_read(task.unlabelled, task.texts, seconds, backbone.block_weights, backbone.device.type)
        return list(map(Query, texts))

    def _prior(self) -> Tensor | Literal["unlabelled"] | None:
        """Return the classes' stated shares, "unlabelled" if they are to be estimated, or None if there is no prior."""
        if self.task.prior == "unlabelled":
            return "unlabelled"
        shares = stated_shares(self.task.prior, self.task.sizes())
        return torch.tensor(shares, device=self.lm.device) if shares else None
