"""The weights of a teacher's labels."""

import torch
from numpy.testing import assert_allclose
from tiny import CODES, coded, wrap

from batchicl.aggregators.reader import doubtful
from batchicl.aggregators.reader.ensemble import ProbeEnsemble
from batchicl.task.origins import Origin
from batchicl.task.task import Task

TEXTS, TRUTH = coded(60)
OWN = 9
# One of the person's labels is wrong too.
WRONG = {4, 20, 31, 42, 53}
LABELS = [list(CODES)[(row + 1) % 3] if row in WRONG else label for row, label in enumerate(TRUTH)]


def labelled_features():
    task = Task.parse(TEXTS, LABELS).with_origins([Origin()] * OWN + [Origin("teacher")] * (60 - OWN))
    return wrap(aggregator="reader").fit_task(task).state_.labelled


@torch.no_grad()
def test_only_a_teachers_wrong_labels_lose_their_weight():
    examples = labelled_features()
    weights = doubtful.weigh_taught(examples).weights.tolist()
    weight_of = {TEXTS.index(text): weight for (text,), weight in zip(examples.features.texts, weights, strict=True)}
    assert [weight_of[row] for row in range(OWN)] == [1] * OWN
    assert {row for row in range(OWN, 60) if weight_of[row] < 0.2} == WRONG - {4}
    assert max(weight_of[row] for row in range(OWN, 60)) <= doubtful.TAUGHT_WEIGHT + 1e-6


@torch.no_grad()
def test_a_lead_is_about_that_of_a_probe_fitted_without_the_example():
    examples = labelled_features()
    leads = doubtful.label_leads(examples)
    for row in (int(leads.argmin()), int(leads.argmax())):
        probes, _ = ProbeEnsemble.fit([doubtful.JUDGE], examples.take([at for at in range(60) if at != row]))
        scores = probes.score(examples.features[[row]])[..., 0]
        # The scaler, the terms' weights and the classes' balance are fitted anew here, so the two are not equal.
        assert_allclose(doubtful.lead_of_labels(scores, examples.targets[[row]]), leads[row], rtol=0.15)
