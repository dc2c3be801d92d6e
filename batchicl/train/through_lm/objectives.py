"""What an adapter is trained on: the LM's own labels, or its own answers."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from batchicl.aggregators import Aggregator, NearestAggregator
from batchicl.aggregators.reader.taught import own_logits
from batchicl.data.tasks import Rows, TaskData
from batchicl.lm_predictor import LMPredictor
from batchicl.train import one_task
from batchicl.utils import autocast
from batchicl.utils.devices import placed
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

    def __init__(self, engine: Engine, task: TaskData, aggregator: Aggregator) -> None:
        self.fit = LMPredictor(engine, aggregator.eval(), task.task(one_task.as_examples(task, task.train)))
        self.rows = Rows.join([task.train, task.test])
        texts = [{name: value[:MAX_CHARACTERS] for name, value in text.items()} for text in self.rows.texts]
        self.queries = self.fit.excerpts(texts)

    @abstractmethod
    def loss(self, rows: list[int]) -> Tensor: ...


class _Unread(Aggregator):
    """Gives a `LMPredictor` for its prompts alone."""

    kinds = ("classification", "multi_label")
    reads_whole_texts = skips_shared_sentences = True

    def fit(self, *unused: Any) -> None:
        return None

    def forward(self, *unused: Any) -> Tensor:
        raise NotImplementedError


class LabelLoss(Objective):
    def __init__(self, engine: Engine, task: TaskData, earlier_biases: dict[str, float]) -> None:
        super().__init__(engine, task, _Unread())
        lm, trained = self.fit.lm, len(task.train)
        self.several = self.fit.task.kind == "multi_label"
        self.tokens = [len(row.tokens) for row in lm.prompter.rows([((), query.fields) for query in self.queries], 1)]
        self.truth = torch.from_numpy(one_task.truth_of(self.fit, self.rows)).float()
        shares = ((self.truth[:trained].sum(0) + 0.5) / (trained + 1)).to(lm.device)
        # The shares are added in the loss, so the adapter need not learn them, and a prior can change them.
        self.log_prior = 0 * shares if self.several else shares.log()
        self.biases = torch.zeros_like(shares)
        usual = self.logits(list(range(min(trained, ROWS_FOR_BIASES)))).mean(0)
        fresh = (shares.logit() * self.several - usual).tolist()
        self.biases = shares.new_tensor(list(map(earlier_biases.get, self.fit.task.wordings, fresh)))

    @autocast.suspended()
    def logits(self, rows: list[int]) -> Tensor:
        budget = min(self.fit.lm.engine.backbone.batch_tokens, MAX_LANE_TOKENS)
        lanes = batches_in_order(rows, self.tokens.__getitem__, budget)
        scores = [cue_scores(self.fit.lm, [self.queries[row] for row in lane]) for lane in lanes]
        return own_logits(torch.cat(scores), self.biases)

    @autocast.suspended()
    def loss(self, rows: list[int]) -> Tensor:
        logits, truth = self.logits(rows), placed(self.truth[rows], self.biases.device)
        if self.several:
            return binary_cross_entropy_with_logits(logits, truth, reduction="sum") / len(rows)
        return cross_entropy(logits + self.log_prior, truth)


class AnswerLoss(Objective):
    def __init__(self, engine: Engine, task: TaskData) -> None:
        nearest = NearestAggregator(shots=SHOTS)
        super().__init__(engine, task, nearest)
        fit, lm = self.fit, self.fit.lm
        self.answers = lm.prompter.answers.ended(fit.task.answers_for(self.rows.given_labels))
        number_of = {
            query.fields: n for n, query in zip(fit.examples.text_ids.tolist(), fit.examples.queries, strict=True)
        }
        for start in range(0, len(self.queries), 512):
            queries = self.queries[start : start + 512]
            own = torch.tensor([number_of.get(query.fields, -1) for query in queries])
            chosen = nearest.choose(lm, fit.state, queries, own[:, None] == fit.examples.text_ids.cpu())
            for query, shots, answer in zip(queries, chosen, self.answers[start:], strict=False):
                query.shots, query.room = shots, len(answer)
        self.tokens = [
            len(row) + query.room for row, query in zip(lm.prompter.own_rows(self.queries), self.queries, strict=True)
        ]

    @autocast.suspended()
    def loss(self, rows: list[int]) -> Tensor:
        return answer_losses(
            self.fit.lm, [self.queries[row] for row in rows], [self.answers[row] for row in rows]
        ).mean()
