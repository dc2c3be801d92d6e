import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from tiny import LABELS, QUERIES, TEXTS, trained_attention, wrap

from batchicl import AutoBatchICL
from batchicl.aggregators import AttentionAggregator, MeanAggregator
from batchicl.studies.baselines import ZeroShot


@pytest.mark.parametrize("options", [{}, {"epochs": 2, "site": "post_attention", "calibrate": False}])
def test_untrained_it_is_the_mean_and_is_refused_unless_it_was_saved(options, model_folder, tmp_path):
    mean, attention = (wrap(aggregator=cls(**options)) for cls in (MeanAggregator, AttentionAggregator))
    with pytest.raises(ValueError, match="no trained weights"):
        attention.fit(TEXTS, LABELS)
    attention.save_pretrained(tmp_path)
    attention = AutoBatchICL.from_pretrained(tmp_path, base_model=model_folder).fit(TEXTS, LABELS)
    assert_array_equal(attention.predict_proba(QUERIES), mean.fit(TEXTS, LABELS).predict_proba(QUERIES))
    attention.fit(TEXTS, LABELS, kind="generation")
    assert attention.generate(QUERIES, 4) == mean.fit(TEXTS, LABELS, kind="generation").generate(QUERIES, 4)


def test_a_weight_of_zero_gives_the_zero_shot_answer_and_weights_can_go_below_it():
    def probabilities(weight):
        aggregator = AttentionAggregator(layer=2, calibrate=False, strength=1.0)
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


@pytest.mark.slow
def test_it_leaves_the_mean_only_where_the_left_out_examples_gain():
    def fitted(aggregator):
        return wrap(aggregator=aggregator).fit(TEXTS, LABELS)

    expected, strengths = fitted(MeanAggregator()).predict_proba(QUERIES), []
    for seed in range(8):
        aggregator = trained_attention(strength="auto")
        torch.manual_seed(seed)
        torch.nn.init.normal_(aggregator.output.weight, std=1.0)
        model = fitted(aggregator)
        strengths.append(model.aggregator_.choices(model.state_)["strength"])
        assert (abs(model.predict_proba(QUERIES) - expected).max() < 1e-4) == (strengths[-1] == 0)
    assert 0 in strengths and max(strengths) > 0
