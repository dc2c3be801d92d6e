import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from tiny import LABELS, QUERIES, TEXTS, trained_attention, wrap

from batchicl.aggregators import AttentionAggregator, MeanAggregator
from batchicl.analysis.baselines import ZeroShot


@pytest.mark.parametrize("options", [{}, {"epochs": 2, "site": "post_attention", "calibrate": False}])
def test_untrained_it_is_the_mean_and_says_so(options):
    mean, attention = (wrap(aggregator=cls(**options)) for cls in (MeanAggregator, AttentionAggregator))
    with pytest.warns(UserWarning, match="untrained"):
        attention.fit(TEXTS, LABELS)
    assert_array_equal(attention.predict_proba(QUERIES), mean.fit(TEXTS, LABELS).predict_proba(QUERIES))
    with pytest.warns(UserWarning, match="untrained"):
        attention.fit(TEXTS, LABELS, kind="generation")
    assert attention.generate(QUERIES, 4) == mean.fit(TEXTS, LABELS, kind="generation").generate(QUERIES, 4)


@pytest.mark.filterwarnings("ignore:.*untrained")
def test_a_weight_of_zero_gives_the_zero_shot_answer_and_weights_can_go_below_it():
    def probabilities(weight):
        aggregator = AttentionAggregator(layer=2, calibrate=False)
        torch.nn.init.constant_(aggregator.output.bias, weight - 1)
        return wrap(aggregator=aggregator).fit(TEXTS, LABELS).predict_proba(QUERIES)

    zero_shot = wrap(aggregator=ZeroShot()).fit(TEXTS, LABELS).predict_proba(QUERIES)
    assert_allclose(probabilities(0), zero_shot, atol=1e-4)
    assert abs(probabilities(-1) - zero_shot).max() > 0.01


def test_a_labels_index_does_not_matter():
    wordings = sorted(set(LABELS))

    def probabilities(indices):
        names = dict(zip(indices, wordings, strict=True))
        labels = [indices[wordings.index(label)] for label in LABELS]
        return wrap(aggregator=trained_attention()).fit(TEXTS, labels, label_names=names).predict_proba(QUERIES)

    assert_allclose(probabilities([2, 0, 3, 1])[:, [2, 0, 3, 1]], probabilities([0, 1, 2, 3]), atol=1e-4)
