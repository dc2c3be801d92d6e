from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from tiny import LABELS, QUERIES, TEXTS, wrap
from torch.nn.functional import one_hot

from batchicl import AutoBatchICL
from batchicl.aggregators import ReaderAggregator, probes
from batchicl.aggregators.holdout import without_copies
from batchicl.aggregators.probes import Batch, fit_logistic
from batchicl.aggregators.reader import aggregator
from batchicl.aggregators.reader.combiner import ViewCombiner
from batchicl.aggregators.reader.features import Features, Featuriser, LabelledFeatures
from batchicl.train.on_latents.episodes import sample_episode
from batchicl.train.on_latents.synthetic import synthetic_bank

READER = ReaderAggregator.from_pretrained()
CONTEXTS = pytest.mark.parametrize("context", ReaderAggregator.contexts)


def test_closed_form_leave_one_out_equals_refitting():
    torch.manual_seed(0)
    points, targets, penalties = torch.randn(9, 5).double(), torch.randn(9, 3).double(), torch.rand(9).double() + 0.1

    def slope(rows):
        x, weights = points[rows], 1 / penalties[rows, None]
        return torch.linalg.solve(x.T @ (weights * x) + torch.eye(5), x.T @ (weights * targets[rows]))

    coefficients, left_out = probes.fit_dual(points @ points.T, targets, penalties)
    assert_allclose(points.T @ coefficients.double(), slope(list(range(9))), atol=1e-5)
    assert_allclose(
        left_out, torch.stack([points[i] @ slope([j for j in range(9) if j != i]) for i in range(9)]), atol=1e-5
    )


@torch.no_grad()
def logits_of(features, targets, wordings, queries, reader=READER):
    return reader.fit_head(LabelledFeatures(features, targets, torch.ones(len(targets)), wordings))[0].logits(queries)


def scrambled():
    """Return a reader with one more layer and large weights, which would show a fault that the shipped ones hide."""
    torch.manual_seed(0)
    reader = READER.with_options(layers=2)
    for weight in reader.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    return reader


def test_invariant_to_example_order_and_equivariant_to_class_order():
    bank = synthetic_bank("five classes")
    classes = len(bank.wordings)
    assert classes > 2
    examples, targets, queries = bank.features[: 3 * classes + 1], bank.targets[: 3 * classes + 1], bank.features[-5:]
    logits = partial(logits_of, reader=scrambled())
    expected = logits(examples, targets, bank.wordings, queries)
    assert (expected - logits_of(examples, targets, bank.wordings, queries)).abs().max() > 0.1

    rows = torch.randperm(len(targets), generator=torch.Generator().manual_seed(0))
    assert_allclose(logits(examples[rows], targets[rows], bank.wordings, queries), expected, atol=1e-3)
    order = torch.arange(classes).roll(1)
    examples, queries = (replace(f, label_scores=f.label_scores[..., order]) for f in (examples, queries))
    assert_allclose(
        logits(examples, order.argsort()[targets], bank.wordings[order], queries), expected[:, order], atol=1e-3
    )


@torch.no_grad()
def test_the_cached_examples_side_equals_one_pass_under_a_prefix_lm_mask():
    torch.manual_seed(0)
    network, scores, targets = (
        scrambled().network,
        torch.randn(10, 3, len(READER.views)),
        torch.tensor([0, 1, 2, 0, 0, 1]),
    )
    support_kv = network.encode_support(scores[:6], targets, torch.ones(6))
    signs = torch.cat([2.0 * one_hot(targets).T - 1, torch.zeros(3, 4)], 1)
    cells = network.embed_cells(scores, support_kv.sizes, signs)
    mask = torch.cat([support_kv.log_weights, torch.full((3, 1, 1, 4), -torch.inf)], -1)  # no row sees a query
    for layer in network.layers:
        cells = layer(cells, *layer.keys_values(cells), mask)
    expected = scores[6:] @ network.adjusted_weights(support_kv, cells[:, 6:])[..., None]
    assert_allclose(network(support_kv, scores[6:]), expected[..., 0], atol=1e-4)


def test_the_shipped_weights_are_small_and_beat_untrained_ones():
    assert 0 < sum(file.stat().st_size for file in Path(aggregator.__file__).with_name("weights").iterdir()) < 5e6
    episodes = [sample_episode(READER.views, synthetic_bank(f"test {n}"), f"test {n}") for n in range(60)]

    @torch.no_grad()
    def loss(reader):
        total = 0
        for scores, targets, queries, truth in episodes:
            support_kv = reader.network.encode_support(scores, targets, torch.ones(len(targets)))
            total += torch.nn.functional.cross_entropy(reader.network(support_kv, queries), truth)
        return total

    assert loss(READER) < loss(ReaderAggregator.untrained())


def test_a_new_reader_has_the_shipped_weights_or_is_refused():
    new, shipped = (wrap(aggregator=each(context="zero_shot")) for each in (ReaderAggregator, READER.with_options))
    assert_allclose(*(model.fit(TEXTS, LABELS).predict_proba(QUERIES) for model in (new, shipped)), atol=0)
    with pytest.raises(ValueError, match="no trained weights"):
        wrap(aggregator=ReaderAggregator(width=16)).fit(TEXTS, LABELS)


def test_it_is_the_default_for_classification_only():
    model = wrap(aggregator="auto")
    assert (model.fit(TEXTS, LABELS).aggregator_.name, model.state_.context) == ("reader", "parallel")
    assert model.fit(TEXTS, LABELS, kind="generation").aggregator_.name == "nearest"
    with pytest.raises(ValueError, match="supports classification"):
        wrap(aggregator="reader").fit(TEXTS, LABELS, kind="generation")


@CONTEXTS
@pytest.mark.parametrize(
    ("texts", "labels"),
    [
        (["a", "b"], [0, 1]),
        (["same", "same"], [0, 1]),
        (["same", "same", "", "", "c"], [0, 0, 1, 0, 1]),
        (["lone", *(f"text {n}" for n in range(40))], [0] + [1] * 40),
    ],
)
def test_awkward_examples_give_finite_probabilities(lm, context, texts, labels):
    model = wrap(lm, ReaderAggregator.from_pretrained(context=context)).fit(texts, labels)
    assert np.isfinite(np.log(model.predict_proba(QUERIES))).all()


def test_constant_features_give_no_opinion():
    bank = synthetic_bank("five classes")
    classes = len(bank.wordings)
    flat = Features(bank.features.texts, *map(torch.ones_like, bank.features.tensors))
    logits = logits_of(flat[: 2 * classes], bank.targets[: 2 * classes], flat[:classes], flat[:3])
    assert_allclose(logits.softmax(-1), 1 / classes, atol=1e-3)


def test_a_rare_class_is_still_predicted():
    bank = synthetic_bank("five classes")
    states = bank.features.states + 2 * one_hot(bank.targets, bank.features.states.shape[-1])[:, None, None]
    features = replace(bank.features, states=states)
    rows = [0, *((bank.targets != 0).nonzero()[:, 0].tolist())]
    logits = logits_of(features[rows], bank.targets[rows], bank.wordings, features[bank.targets == 0][1:])
    assert (logits.argmax(1) == 0).float().mean() > 0.7


@CONTEXTS
def test_an_examples_latent_does_not_know_its_own_label(lm, context):
    def own_features(label):
        reader = ReaderAggregator.from_pretrained(context=context)
        fit = wrap(lm, reader).fit([*"abcdefgh", "Hi", "Hi"], [*"stuvwxyz", label, label])._predictor
        with torch.no_grad():
            return fit.state.featuriser.of_examples(fit.lm, fit.examples, [fit.places[8]]).states

    assert_allclose(own_features("x"), own_features("z"), atol=1e-5)


def test_with_few_classes_every_example_sees_a_balanced_context(lm, monkeypatch):
    fit = wrap(lm, "reader").fit(TEXTS[:6], ["x", "z"] * 3)._predictor
    featuriser, masks = fit.state.featuriser, []
    monkeypatch.setattr(type(featuriser), "of_queries", lambda self, lm, queries, hidden: masks.append(hidden))
    featuriser.of_examples(fit.lm, fit.examples, list(range(6)))
    assert ((~masks[0]).long() @ one_hot(featuriser.classes)).tolist() == [[2, 2]] * 6


def test_the_token_budget_keeps_the_context_balanced_and_the_reader_still_reads_every_example(lm):
    texts, labels = [f"{n} {TEXTS[n % 7]}" for n in range(30)], ["x"] * 24 + ["z"] * 6
    model = wrap(lm, ReaderAggregator.from_pretrained(context_tokens=150)).fit(texts, labels)
    fit, featuriser = model._predictor, model.state_.featuriser
    assert 100 < sum(map(fit.lm.example_length, featuriser.shown)) <= 150
    assert abs(np.diff(featuriser.classes.bincount())) <= 1
    before = model.predict_proba(QUERIES)
    unshown = next(index for index, place in enumerate(fit.places) if place not in featuriser.shown)
    assert not np.allclose(model.remove_examples([unshown]).predict_proba(QUERIES), before, atol=1e-5)


@pytest.mark.parametrize(("length", "shown"), [(32, 32), (64, 16), (100, 16), (256, 8), (1024, 2), (1025, 0)])
def test_by_default_only_long_examples_get_more_than_the_usual_tokens(lm, length, shown):
    examples = wrap(lm, "reader").fit([f"text {n}" for n in range(40)], ["x", "z"] * 20)._predictor.examples
    sized = SimpleNamespace(example_length=lambda index: length, encode=lambda context, indices: None)
    assert len(Featuriser.choose(sized, examples, "parallel").shown) == shown


def test_a_query_costs_one_pass_over_its_own_tokens_however_many_labels(lm, inputs_of):
    labels = [f"kind {n} of 200" for n in range(200)]
    model = wrap(lm, "reader").fit([f"text {n}" for n in range(200)], labels, list_labels=False)
    with inputs_of(lm) as calls:
        probabilities = model.predict_proba(["Hi"])
    assert len(calls) == 1
    assert calls[0].numel() < 20
    assert np.isfinite(np.log(probabilities)).all()


def test_limits_are_refused_before_any_model_call(lm, inputs_of):
    for count, classes in ((5001, 2), (201, 201)):
        with inputs_of(lm) as calls, pytest.raises(ValueError, match="up to 5,000 examples in 200 classes"):
            wrap(lm, "reader").fit(["a"] * count, [n % classes for n in range(count)], list_labels=False)
        assert not calls


def test_the_corrections_minimise_the_penalised_loss_and_apply_from_fifty_examples():
    torch.manual_seed(0)
    targets, scores, logits, weights = (
        torch.arange(300) % 5,
        torch.randn(300, 5, 4),
        torch.randn(300, 5),
        torch.rand(300),
    )
    scores[..., 2] += 2 * one_hot(targets)
    best = fit_logistic([Batch(scores, targets, weights, logits)], torch.zeros(4), 60.0).requires_grad_()
    losses = torch.nn.functional.cross_entropy(logits + scores @ best, targets, reduction="none")
    (weights @ losses + 30 * best.square().sum()).backward()
    assert best.grad.abs().max() < 1e-2
    assert best.argmax() == 2
    texts, labels = [f"{n} {TEXTS[n % 7]}" for n in range(50)], [LABELS[n % 7] for n in range(50)]
    assert wrap(aggregator=READER).fit(texts, labels).state_.head.combiner.coef.any()
    assert not wrap(aggregator=READER).fit(texts[1:], labels[1:]).state_.head.combiner.coef.any()


@pytest.mark.slow
def test_on_a_real_model_the_network_beats_the_fixed_weighting_and_that_beats_equal_weights():
    folder = Path(__file__).parents[2] / "examples"
    examples, tickets = (pd.read_csv(folder / name) for name in ("tickets_labelled.csv", "tickets_training.csv"))
    lm = AutoBatchICL.from_pretrained("HuggingFaceTB/SmolLM2-135M", progress=False)
    model = lm.fit(examples.text, examples.label)
    fit, truth = model.predictor_, torch.tensor([list(model.classes_).index(label) for label in tickets.label])
    state, targets = fit.state, fit.examples.targets[without_copies(fit.examples)[0]]
    scores = fit.collect(
        lambda queries: state.head.probes.score(state.featuriser.of_queries(fit.lm, queries)), tickets.text, ""
    )

    @torch.no_grad()
    def loss(reader):
        logits = ViewCombiner.fit(reader.network, reader.views, state.loo_scores, targets, torch.ones(len(targets)))(
            scores
        )
        return float(torch.nn.functional.cross_entropy(logits, truth))

    def loss_of(view_weights):
        return float(torch.nn.functional.cross_entropy(scores @ view_weights, truth))

    assert np.mean(model.predict(tickets.text) == tickets.label) >= 0.9
    assert (
        loss(model.aggregator_)
        < loss_of(model.aggregator_.network.fixed_weights)
        < loss_of(ReaderAggregator.untrained().network.fixed_weights)
    )

    filler = " ".join(f"On day {n} the river rose a little, and the herons stood in the reeds." for n in range(20))
    hidden = [f"{filler} {text} {filler[:279]}" for text in tickets.text[:4]]
    assert list(model.predict(hidden)) == list(model.predict(tickets.text[:4]))
