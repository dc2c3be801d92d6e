import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from tiny import LABELS, QUERIES, TEXTS, tiny_model, trained_attention, wrap

from batchicl import AutoBatchICL
from batchicl.aggregators import AttentionAggregator, MeanAggregator
from batchicl.aggregators.attention import steering
from batchicl.studies.baselines import ZeroShot


@pytest.mark.parametrize(
    "options", [{"layer": 2}, {"layer": 2, "epochs": 2, "site": "post_attention", "calibrate": False}]
)
def test_untrained_it_is_the_mean_and_is_refused_unless_it_was_saved(options, model_folder, tmp_path):
    mean = wrap(aggregator=MeanAggregator(**options))
    attention = wrap(aggregator=AttentionAggregator.untrained(**options))
    with pytest.raises(ValueError, match="no trained weights"):
        attention.fit(TEXTS, LABELS)
    attention.save_pretrained(tmp_path)
    attention = AutoBatchICL.from_pretrained(tmp_path, base_model=model_folder).fit(TEXTS, LABELS)
    assert_array_equal(attention.predict_proba(QUERIES), mean.fit(TEXTS, LABELS).predict_proba(QUERIES))
    attention.fit(TEXTS, LABELS, kind="generation")
    assert attention.generate(QUERIES, 4) == mean.fit(TEXTS, LABELS, kind="generation").generate(QUERIES, 4)


def test_a_weight_of_zero_gives_the_zero_shot_answer_and_weights_can_go_below_it():
    def probabilities(weight):
        aggregator = AttentionAggregator(layer=2, calibrate=False, strength=1.0, steer=False)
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
def test_without_steering_it_leaves_the_mean_only_where_the_left_out_examples_gain():
    def fitted(aggregator):
        return wrap(aggregator=aggregator).fit(TEXTS, LABELS)

    expected, strengths = fitted(MeanAggregator()).predict_proba(QUERIES), []
    for seed in range(8):
        aggregator = trained_attention(strength="auto", steer=False)
        torch.manual_seed(seed)
        torch.nn.init.normal_(aggregator.output.weight, std=1.0)
        model = fitted(aggregator)
        strengths.append(model.aggregator_.choices(model.state_)["strength"])
        assert (abs(model.predict_proba(QUERIES) - expected).max() < 1e-4) == (strengths[-1] == 0)
    assert 0 in strengths and max(strengths) > 0


@pytest.mark.parametrize("hidden_size", [32, 64])
def test_the_shipped_weights_serve_an_lm_of_any_width(hidden_size, tmp_path):
    wrap(aggregator="attention").save_pretrained(tmp_path)
    lm = tiny_model(hidden_size=hidden_size)
    model = wrap(lm, AttentionAggregator.from_pretrained(tmp_path)).fit(TEXTS, LABELS)
    mean = wrap(lm, MeanAggregator(layer=model.state_.layer)).fit(TEXTS, LABELS)
    assert model.state_.layer == lm.config.num_hidden_layers - 1
    assert abs(model.predict_proba(QUERIES) - mean.predict_proba(QUERIES)).max() > 0.01


@pytest.mark.parametrize("copying", [2.0, 0.0, -2.0])
def test_steering_gives_the_wanted_logits_whether_or_not_the_lm_copies_labels(copying):
    torch.manual_seed(0)
    targets = torch.arange(12) % 3
    scores = torch.randn(5, 12, 3) + copying * torch.nn.functional.one_hot(targets)
    shares = torch.rand(5, 12).softmax(-1)
    wanted = torch.randn(5, 3)
    weights = steering.steer(wanted, scores, shares)
    change = torch.einsum("qe,qec->qc", weights * shares, scores)
    assert_allclose(change.log_softmax(-1), wanted.log_softmax(-1), atol=0.15)  # the penalty shrinks it a little
    assert_allclose((weights * shares).sum(-1), 0, atol=1e-4)  # so the mix is as long as the mean


def test_steering_stays_bounded_where_the_examples_have_no_effect():
    scores = torch.tensor([-1.0, -2.0]).expand(1, 4, 2)
    assert_allclose(steering.steer(torch.tensor([[3.0, -3.0]]), scores, torch.full((1, 4), 0.25)), 0, atol=1e-4)


@pytest.mark.slow
def test_on_a_real_model_the_shipped_weights_learn_labels_that_mean_nothing():
    texts = ["The striker scored twice.", "They lost the cup final.", "The coach praised his defence."]
    texts += ["Simmer the onions in butter.", "Bake the loaf for an hour.", "Add salt and stir the soup."]
    model = AutoBatchICL.from_pretrained("HuggingFaceTB/SmolLM2-135M", "attention").fit(texts, list("aaabbb"))
    queries = ["The keeper saved a penalty.", "Whisk the eggs with sugar.", "Our team won.", "Fry the garlic in oil."]
    assert list(model.predict(queries)) == list("abab")
