"""The blend of the reader's answer with an adapted LM's own, which is fitted on held-out rows."""

from typing import Any

import torch

from batchicl.aggregators.probes import Batch, fit_logistic
from batchicl.aggregators.reader.combiner import best_threshold
from batchicl.data.tasks import TaskData
from batchicl.lm_predictor import LMPredictor
from batchicl.prediction.metrics import by_row
from batchicl.prediction.predictions import Predictions
from batchicl.train import one_task
from batchicl.train.base_module import Measures
from batchicl.train.through_lm.objectives import LabelLoss

# These are the weights of the reader's logits and of the LM's own, before the held-out rows move them. They are rough
# choices, not tuned, which give the two about an equal say.
READER_WEIGHT = 0.45
LM_WEIGHT = 0.4
# The held-out rows are few, so an L2 penalty of this strength holds the weights near those. It is a rough choice too.
WEIGHT_PENALTY = 60.0


@torch.no_grad()
def fit_blend(fit: LMPredictor, objective: LabelLoss, task: TaskData) -> tuple[dict[str, Any], Measures]:
    """Fit the blend on the task's test rows. Return the reader's option `adapter_blend`, and each row's measures.

    The adapter overfits its training rows, so those could not tell how much to rely on it.
    """
    log_prior = torch.tensor(fit.log_prior).float()
    truth = torch.from_numpy(one_task.truth_of(fit.task, task.test))
    texts = fit.task.read_texts(task.test.texts)
    reader_logits = torch.tensor(fit.balanced_logits(texts, "Judging")).float().nan_to_num()
    held_out_rows = list(range(len(task.train), len(objective.rows)))
    lm_logits = objective.logits(held_out_rows).cpu()
    both_logits = torch.stack([reader_logits, lm_logits], -1)  # [rows, classes, 2]

    if task.kind.multilabel:
        batch = Batch.binary(both_logits.flatten(0, 1), truth.flatten(), torch.ones(truth.numel()))
    else:
        batch = Batch(both_logits, truth.long().argmax(1), torch.ones(len(truth)), log_prior.expand(len(truth), -1))
    weights = fit_logistic([batch], torch.tensor([READER_WEIGHT, LM_WEIGHT]), WEIGHT_PENALTY).clamp_min(0)

    logits = both_logits @ weights
    threshold = None
    if task.kind.multilabel:
        probabilities = logits.sigmoid()
        threshold = best_threshold(probabilities.flatten(), truth.flatten().float(), batch.weights)
    else:
        probabilities = (logits + log_prior).softmax(-1)

    biases = [list(pair) for pair in zip(fit.task.wordings, objective.biases.tolist(), strict=True)]
    blend = {"biases": biases, "reader": float(weights[0]), "lm": float(weights[1]), "threshold": threshold}
    return blend, by_row(Predictions(probabilities.double().numpy(), threshold), truth.numpy())
