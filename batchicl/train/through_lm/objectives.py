"""What an adapter is trained on: the LM's own labels, or its own answers."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from batchicl.aggregators import NearestAggregator
from batchicl.aggregators.reader.head import label_logits
from batchicl.data.rows import Rows
from batchicl.data.tasks import TaskData
from batchicl.lm_predictor import run_fit
from batchicl.task.task import Task
from batchicl.train import one_task
from batchicl.utils import autocast
from batchicl.utils.tensors import to_device
from batchicl.wrappers.binding import BoundTask
from batchicl.wrappers.engine import Engine
from batchicl.wrappers.routes.route import batches_in_order
from batchicl.wrappers.training import answer_losses, cue_scores

# Of a longer field, training reads the start. That bounds its memory.
MAX_CHARACTERS = 4_000
# Attention within a lane is quadratic.
MAX_LANE_TOKENS = 1_024
# How many rows show the LM's bias for each label.
ROWS_FOR_BIASES = 64
# Fewer than an untrained LM is given: an adapted one needs them only for what it could not learn by heart.
SHOTS = 2


class Objective(ABC):
    """The training rows and then the held-out ones as queries, and the loss on some of them."""

    tokens: list[int]

    def __init__(self, bound: BoundTask, task: TaskData) -> None:
        self.bound = bound
        self.rows = Rows.join([task.train, task.test])
        texts = [{name: value[:MAX_CHARACTERS] for name, value in text.items()} for text in self.rows.texts]
        self.queries = self.bound.excerpts(texts)

    @abstractmethod
    def loss(self, rows: list[int]) -> Tensor: ...


class LabelLoss(Objective):
    def __init__(self, engine: Engine, task: TaskData, earlier_biases: dict[str, float]) -> None:
        super().__init__(BoundTask(engine.with_plain_prompts, _with_examples(task).as_support()), task)
        lm = self.bound.lm
        trained = len(task.train)
        self.several = self.bound.task.kind.multilabel
        self.tokens = [len(row.tokens) for row in lm.prompter.rows([((), query.fields) for query in self.queries], 1)]
        self.truth = torch.from_numpy(one_task.truth_of(self.bound.task, self.rows)).float()
        shares = ((self.truth[:trained].sum(0) + 0.5) / (trained + 1)).to(lm.device)
        # The shares are added in the loss, so the adapter need not learn them, and a prior can change them.
        self.log_prior = 0 * shares if self.several else shares.log()
        self.biases = torch.zeros_like(shares)
        usual = self.logits(list(range(min(trained, ROWS_FOR_BIASES)))).mean(0)
        fresh = (shares.logit() * self.several - usual).tolist()
        self.biases = shares.new_tensor(list(map(earlier_biases.get, self.bound.task.wordings, fresh)))

    @autocast.suspend()
    def logits(self, rows: list[int]) -> Tensor:
        budget = min(self.bound.lm.engine.backbone.batch_tokens, MAX_LANE_TOKENS)
        lanes = batches_in_order(rows, self.tokens.__getitem__, budget)
        scores = [cue_scores(self.bound.lm, [self.queries[row] for row in lane]) for lane in lanes]
        return label_logits(torch.cat(scores), self.biases)

    @autocast.suspend()
    def loss(self, rows: list[int]) -> Tensor:
        logits = self.logits(rows)
        truth = to_device(self.truth[rows], self.biases.device)
        if self.several:
            return binary_cross_entropy_with_logits(logits, truth, reduction="sum") / len(rows)
        return cross_entropy(logits + self.log_prior, truth)


class AnswerLoss(Objective):
    def __init__(self, engine: Engine, task: TaskData) -> None:
        nearest = NearestAggregator(shots=SHOTS)
        fit = run_fit(engine, nearest.eval(), _with_examples(task))
        super().__init__(fit.bound, task)
        lm = fit.lm
        self.answers = lm.prompter.answers.ended(fit.task.answers_for(self.rows.given_labels))
        number_of = {
            query.fields: n for n, query in zip(fit.examples.text_ids.tolist(), fit.examples.queries, strict=True)
        }
        for start in range(0, len(self.queries), 512):
            queries = self.queries[start : start + 512]
            text_ids = torch.tensor([number_of.get(query.fields, -1) for query in queries])
            chosen = nearest.choose(lm, fit.state, queries, text_ids[:, None] == fit.examples.text_ids.cpu())
            for query, shots, answer in zip(queries, chosen, self.answers[start:], strict=False):
                query.shots = shots
                query.room = len(answer)
        self.tokens = [
            len(row) + query.room for row, query in zip(lm.prompter.own_rows(self.queries), self.queries, strict=True)
        ]

    @autocast.suspend()
    def loss(self, rows: list[int]) -> Tensor:
        return answer_losses(
            self.bound.lm, [self.queries[row] for row in rows], [self.answers[row] for row in rows]
        ).mean()


def _with_examples(task: TaskData) -> Task:
    return task.task(one_task.as_examples(task, task.train))
