"""The reader's logits taken apart, and its networks switched off."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, softmax
from tiny import coded, coded_sets, words, wrap

from batchicl import AutoBatchICL, analysis
from batchicl.aggregators import ReaderAggregator
from batchicl.aggregators.reader.combiner import MIN_EXAMPLES

QUERIES = coded(5, start=200)[0]


def weighted_sum(parts):
    return np.einsum("tcv,tv->tc", parts["scores"], parts["weights"]) + parts["intercepts"]


@pytest.mark.parametrize("examples", [coded(8), coded(MIN_EXAMPLES + 2), coded_sets(16)], ids=["few", "many", "sets"])
def test_the_scores_and_weights_alone_give_the_probabilities(examples):
    model = wrap(aggregator="reader").fit(*examples)
    parts = analysis.view_scores(model, QUERIES)
    logits = weighted_sum(parts)
    probabilities = expit(logits) if isinstance(examples[1][0], list) else softmax(logits, 1)
    assert_allclose(probabilities, model.predict_proba(QUERIES), atol=1e-4)
    assert_allclose(parts["adjustments"], 0, atol=1e-4)
    assert parts["scores"].shape == (5, 3, 24) and len(set(parts["views"])) == 24
    assert parts["views"][0] == "ridge(states=cue 3 4)" and parts["views"][4] == "ridge(states=text 2 3 4)"
    needs_more = [name.startswith(("relation", "centroid")) or "encoder" in name for name in parts["views"]]
    assert list(~parts["scores"].any((0, 1))) == needs_more


def test_the_adjustments_are_the_later_steps():
    texts, labels = coded(9)
    shares = {"billing": 0.7, "login": 0.2, "shipping": 0.1}
    model = wrap(aggregator="reader").fit(texts, labels, prior=shares)
    long_text = " ".join(f"{words(n, 6)} parcel courier." for n in range(40))
    asked = [QUERIES[0], f"Hi team,\n\n{QUERIES[1]}\n\nKind regards,\nAnn", texts[0], long_text]
    parts = analysis.view_scores(model, asked)
    logits = weighted_sum(parts) + parts["adjustments"]
    assert_allclose(softmax(logits, 1), model.predict_proba(asked), atol=1e-4)
    is_only_the_prior = np.isclose(parts["adjustments"], np.log([*shares.values()]), atol=1e-4).all(1)
    assert list(is_only_the_prior) == [True, True, False, False]


def test_the_views_take_no_more_passes_than_the_answers(lm, inputs_of):
    model = wrap(lm, "reader").fit(*coded(9))
    with inputs_of(lm) as for_answers:
        model.predict(QUERIES)
    with inputs_of(lm) as for_views:
        analysis.view_scores(model, QUERIES)
    assert len(for_views) == len(for_answers) > 0


def test_another_aggregator_has_no_views():
    with pytest.raises(ValueError, match="Only the reader has views"):
        analysis.view_scores(wrap().fit(*coded(6)), QUERIES)


def weights_of(reader, examples=9):
    return analysis.view_scores(wrap(aggregator=reader).fit(*coded(examples)), QUERIES)["weights"]


def test_each_switch_removes_its_own_step():
    shipped = wrap(aggregator="reader").fit(*coded(9))
    of_task = shipped.state_.head.combiner.support_kv.view_weights
    fixed = shipped.aggregator_.network.fixed_weights
    assert not torch.allclose(of_task, fixed, atol=1e-2)
    assert_allclose(weights_of(ReaderAggregator(prefix_lm=False)), of_task.expand(5, -1), atol=1e-6)
    assert_array_equal(weights_of(ReaderAggregator(prefix_lm=False, gate=False)), fixed.expand(5, -1))
    assert weights_of(ReaderAggregator(gate=False)).std(0).max() > 1e-3


@torch.no_grad()
def test_a_network_that_is_off_has_no_say_in_the_correction_either():
    reader, scrambled = (ReaderAggregator(gate=False, prefix_lm=False) for _ in range(2))
    torch.manual_seed(0)
    for weight in scrambled.parameters():
        weight.normal_()
    assert_array_equal(weights_of(scrambled, MIN_EXAMPLES), weights_of(reader, MIN_EXAMPLES))


def test_a_save_keeps_the_switches_and_the_networks_weights(model_folder, tmp_path):
    reader = ReaderAggregator(gate=False, prefix_lm=False)
    model = AutoBatchICL.from_pretrained(model_folder, reader, progress=False).fit(*coded(9))
    model.save_pretrained(tmp_path)
    loaded = AutoBatchICL.from_pretrained(tmp_path, progress=False)
    assert_allclose(loaded.predict_proba(QUERIES), model.predict_proba(QUERIES), atol=1e-5)
    switched_on = loaded.aggregator_.with_options(gate=True, prefix_lm=True)
    assert_array_equal(weights_of(switched_on), weights_of("reader"))


def test_a_switch_is_true_or_false_and_does_not_make_a_reader_trained():
    with pytest.raises(ValueError, match="gate must be True or False"):
        ReaderAggregator(gate="false")
    assert not ReaderAggregator.untrained(prefix_lm=False).is_trained


def test_evaluate_compares_aggregators_in_a_list(task_folder):
    class Mine(ReaderAggregator):
        pass

    methods = [ReaderAggregator(), "reader", ReaderAggregator(gate=False, prefix_lm=False), Mine()]
    report = analysis.evaluate(task_folder("one"), wrap(), methods, shots=2, draws=1, rows=4)
    answers = {cell.method: cell.predictions for cell in report.cells}
    assert list(answers) == ["reader 2", "reader", "reader(gate=False, prefix_lm=False)", "Mine"]
    assert answers["reader 2"] == answers["reader"] != answers["reader(gate=False, prefix_lm=False)"]
    with pytest.raises(TypeError, match="instance of an Aggregator"):
        analysis.evaluate(task_folder("two"), wrap(), [ReaderAggregator])


def test_auto_does_not_take_the_title_of_an_aggregator(task_folder):
    methods = ["auto", ReaderAggregator()]
    report = analysis.evaluate(task_folder("one"), wrap(aggregator="auto"), methods, shots=2, draws=1, rows=4)
    assert [cell.method for cell in report.cells] == ["auto", "reader"]
