"""The losses on which an adapter is trained for one task: on the LM's own label scores, or on its own answers."""

from abc import ABC, abstractmethod
from itertools import chain

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from batchicl.aggregators import NearestAggregator
from batchicl.aggregators.reader.adapter_blend import label_logits
from batchicl.data.rows import Rows
from batchicl.data.tasks import TaskData
from batchicl.lm_predictor import LMPredictor, run_fit
from batchicl.task.task import Task
from batchicl.train import one_task
from batchicl.utils import autocast
from batchicl.utils.tensors import to_device
from batchicl.wrappers.binding import BoundTask
from batchicl.wrappers.engine import Engine
from batchicl.wrappers.model.backbone import Backbone
from batchicl.wrappers.routes.route import batches_by_budget, batches_in_order
from batchicl.wrappers.training import answer_losses, cue_scores, shares_instruction

# The constants are rough choices, not tuned.
# Training reads only this many characters of a field, which bounds its memory.
MAX_CHARACTERS = 4_000
# Rows are packed into lanes of at most this many tokens, since the cost of attention within a lane is quadratic.
MAX_LANE_TOKENS = 1_024
# The LM's bias for each label is estimated from this many rows.
ROWS_FOR_BIASES = 64
# A prompt for generation shows this many examples. That is fewer than an untrained LM gets, since an adapted LM needs
# examples only for what it could not learn by heart.
SHOTS = 2
# Examples are chosen for this many rows at a time, which bounds the matrix of similarities.
ROWS_PER_CHOICE = 512


class Objective(ABC):
    """A loss on any batch of a task's rows. The training rows are numbered first, and then the held-out rows."""

    tokens: list[int]
    """Each row takes this many tokens in a batch."""
    pass_tokens: list[int]
    """Each row adds this many tokens to a pass of the LM. They include the instruction, unless the rows share it."""
    terms: list[int]
    """Each row adds this many terms to the mean that is the loss."""

    def __init__(self, bound: BoundTask, task: TaskData) -> None:
        self.bound = bound
        self.rows = Rows.join([task.train, task.test])
        texts = [{name: value[:MAX_CHARACTERS] for name, value in text.items()} for text in self.rows.texts]
        self.queries = self.bound.excerpts(texts)

    @property
    def backbone(self) -> Backbone:
        return self.bound.lm.engine.backbone

    def passes(self, rows: list[int], max_tokens: int | None = None) -> list[list[int]]:
        """Split rows into passes of the LM, within `max_tokens` and its `batch_tokens`. A longer row goes alone."""
        return list(batches_by_budget(rows, self.pass_tokens.__getitem__, self._budget(max_tokens)))

    def _budget(self, max_tokens: int | None) -> int:
        return min(max_tokens or self.backbone.batch_tokens, self.backbone.batch_tokens)

    def count_terms(self, rows: list[int]) -> int:
        """Return the number by which the summed loss of these rows is divided to give their mean loss."""
        return sum(self.terms[row] for row in rows)

    @abstractmethod
    def summed_loss(self, rows: list[int]) -> Tensor:
        """Return the sum of the losses of the rows with these numbers."""


class LabelLoss(Objective):
    """The log loss of the LM's label scores, when its prompt has the instruction and no example.

    Args:
        engine: The LM with its adapter.
        task: The task, whose test rows are the held-out rows.
        earlier_biases: The biases that a continued adapter was trained with, by the labels' wordings.
    """

    def __init__(self, engine: Engine, task: TaskData, earlier_biases: dict[str, float]) -> None:
        super().__init__(BoundTask(engine.with_plain_prompts, _with_examples(task).as_support()), task)
        lm = self.bound.lm
        self.multilabel = self.bound.task.kind.multilabel
        prompts = lm.prompter.rows([((), query.fields) for query in self.queries], 1)
        self.tokens = [len(prompt.tokens) for prompt in prompts]
        self._fits_a_lane = [shares_instruction(lm, prompt) for prompt in prompts]
        self.pass_tokens = [
            len(prompt.tokens) if fits_a_lane else len(prompt)
            for prompt, fits_a_lane in zip(prompts, self._fits_a_lane, strict=True)
        ]
        self.terms = [1] * len(prompts)
        self.truth = torch.from_numpy(one_task.truth_of(self.bound.task, self.rows)).float()

        training_count = len(task.train)
        # Half a row is added to each class, as in Jeffreys' prior.
        shares = ((self.truth[:training_count].sum(0) + 0.5) / (training_count + 1)).to(lm.device)
        # The classes' shares are added in the loss, so the adapter need not learn them, and a prior can change them.
        # With several labels, the shares are part of the biases instead.
        self.log_prior = torch.zeros_like(shares) if self.multilabel else shares.log()

        # The biases cancel the LM's preference for some wordings, which shows in its mean logits without biases.
        self.biases = torch.zeros_like(shares)
        mean_logits = self.logits(list(range(min(training_count, ROWS_FOR_BIASES)))).mean(0)
        wanted_logits = shares.logit() if self.multilabel else torch.zeros_like(shares)
        new_biases = zip(self.bound.task.wordings, (wanted_logits - mean_logits).tolist(), strict=True)
        self.biases = shares.new_tensor([earlier_biases.get(wording, bias) for wording, bias in new_biases])

    def passes(self, rows: list[int], max_tokens: int | None = None) -> list[list[int]]:
        """Pack the rows that can share the instruction into lanes. Any others run as whole prompts."""
        packed = [row for row in rows if self._fits_a_lane[row]]
        whole = [row for row in rows if not self._fits_a_lane[row]]
        lane_tokens = min(self._budget(max_tokens), MAX_LANE_TOKENS)
        lanes = batches_in_order(packed, self.pass_tokens.__getitem__, lane_tokens)
        return [*lanes, *super().passes(whole, max_tokens)]

    @autocast.suspend()
    def logits(self, rows: list[int]) -> Tensor:
        """Return the LM's logits [rows, classes], with the biases and without the prior."""
        passes = self.passes(rows)
        scores = torch.cat([cue_scores(self.bound.lm, [self.queries[row] for row in part]) for part in passes])
        place_of = {row: place for place, row in enumerate(chain.from_iterable(passes))}
        places = to_device(torch.tensor([place_of[row] for row in rows]), scores.device)
        return label_logits(scores[places], self.biases)

    @autocast.suspend()
    def summed_loss(self, rows: list[int]) -> Tensor:
        logits = self.logits(rows)
        truth = to_device(self.truth[rows], self.biases.device)
        if self.multilabel:
            return binary_cross_entropy_with_logits(logits, truth, reduction="sum")
        return cross_entropy(logits + self.log_prior, truth, reduction="sum")


class AnswerLoss(Objective):
    """The log loss of each row's answer, when the prompt shows the nearest other examples, as it does in use."""

    def __init__(self, engine: Engine, task: TaskData) -> None:
        nearest = NearestAggregator(shots=SHOTS)
        fit = run_fit(engine, nearest.eval(), _with_examples(task))
        super().__init__(fit.bound, task)
        prompter = fit.lm.prompter
        self.answers = prompter.answers.ended(fit.task.answers_for(self.rows.given_labels))
        self._choose_shots(nearest, fit)
        prompts = prompter.own_rows(self.queries)
        self.tokens = [len(prompt) + query.room for prompt, query in zip(prompts, self.queries, strict=True)]
        self.pass_tokens = [min(tokens, prompter.window) for tokens in self.tokens]
        # Each token of an answer is a term, as far as the window reaches.
        self.terms = [tokens - len(prompt) for tokens, prompt in zip(self.pass_tokens, prompts, strict=True)]

    def _choose_shots(self, nearest: NearestAggregator, fit: LMPredictor) -> None:
        """Give each query room for its answer, and its nearest examples other than those with its own text."""
        example_ids = fit.examples.text_ids.cpu()
        example_texts = [query.fields for query in fit.examples.queries]
        id_of_text = dict(zip(example_texts, example_ids.tolist(), strict=True))
        for start in range(0, len(self.queries), ROWS_PER_CHOICE):
            queries = self.queries[start : start + ROWS_PER_CHOICE]
            answers = self.answers[start : start + ROWS_PER_CHOICE]
            query_ids = torch.tensor([id_of_text.get(query.fields, -1) for query in queries])
            is_own_text = query_ids[:, None] == example_ids
            chosen = nearest.choose(fit.lm, fit.state, queries, is_own_text)
            for query, shots, answer in zip(queries, chosen, answers, strict=True):
                query.shots = shots
                query.room = len(answer)

    @autocast.suspend()
    def summed_loss(self, rows: list[int]) -> Tensor:
        queries = [self.queries[row] for row in rows]
        answers = [self.answers[row] for row in rows]
        return answer_losses(self.bound.lm, queries, answers).sum()


def _with_examples(task: TaskData) -> Task:
    return task.task(one_task.as_examples(task, task.train))
