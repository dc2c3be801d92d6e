"""`mean` and `bayes` against their definitions."""

from dataclasses import replace

import numpy as np
import pytest
import slow
import torch
from numpy.testing import assert_allclose
from tiny import QUERIES, TEXTS, tiny_model, tiny_tokenizer, wrap

from batchicl.aggregators import BayesAggregator, MeanAggregator, holdout
from batchicl.aggregators.holdout import Holdout
from batchicl.protocol import Examples, Query

encode = tiny_tokenizer().encode
WORDS = ["good", "bad", "great deal", "good", "bad"]


def prompt_ids(model, query):
    prompts = model.prompts(query)
    return encode(prompts["zero_shot"]), [encode(prompt) for prompt in prompts["one_shot"]]


def label_ids(model, query):
    prompt = model.prompts(query)["zero_shot"]
    return [encode(f"{prompt.rstrip()} {label}")[len(encode(prompt)) :] for label in model.classes_]


@pytest.mark.parametrize(("layer", "last_tokens", "epochs"), [(0, 1, 1), (2, 2, 1), (3, 2, 1), (2, 3, 3), (1, 20, 2)])
def test_mean_is_batch_icl(lm, layer, last_tokens, epochs):
    aggregator = MeanAggregator(layer=layer, last_tokens=last_tokens, epochs=epochs, calibrate=False)
    model = wrap(lm, aggregator).fit(TEXTS[:5], WORDS)
    for query, actual in zip(QUERIES, model.predict_proba(QUERIES), strict=True):
        zero_shot, one_shot = prompt_ids(model, query)
        means = slow.mean_latents(lm, one_shot, last_tokens, epochs)
        scores = slow.label_scores(lm, zero_shot, label_ids(model, query), {layer: means[layer]})
        assert_allclose(np.log(actual), scores.log_softmax(0), atol=1e-3)


@pytest.mark.parametrize("every_step", [True, False])
@pytest.mark.parametrize("epochs", [1, 2])
def test_mean_generates_from_the_patched_pass(lm, every_step, epochs):
    model = wrap(lm, MeanAggregator(layer=2, every_step=every_step, epochs=epochs))
    model.fit(TEXTS[:3], WORDS[:3], kind="generation")
    (zero_shot, one_shot), generated = prompt_ids(model, QUERIES[0]), []
    for _ in range(6):
        fed = generated if every_step else []
        means = slow.mean_latents(lm, [ids + fed for ids in one_shot], 2 + len(fed), epochs)
        log_probabilities, _ = slow.run(lm, zero_shot + generated, {2: means[2]}, len(zero_shot + fed))
        generated.append(int(log_probabilities[-1].argmax()))
    assert model.generate(QUERIES[:1], 6) == [tiny_tokenizer().decode(generated, skip_special_tokens=True).strip()]


def test_bayes_sums_the_evidence(lm):
    model = wrap(lm, BayesAggregator(beta=0.4, calibrate=False)).fit(TEXTS[:5], WORDS)
    (zero_shot, one_shot), labels = prompt_ids(model, QUERIES[0]), label_ids(model, QUERIES[0])
    prior = slow.label_scores(lm, zero_shot, labels)
    scores = prior + 0.4 * sum(slow.label_scores(lm, ids, labels) - prior for ids in one_shot)
    assert_allclose(np.log(model.predict_proba(QUERIES[:1])[0]), scores.log_softmax(0), atol=1e-3)


@pytest.mark.parametrize("labels", ["ababab", "aaabbb", "abbaab"])
def test_automatic_beta_has_the_least_leave_one_out_loss(lm, labels):
    def log_probabilities(held):
        """Of each other example alone, less the zero-shot ones; and those."""
        others = [i for i in range(6) if i != held]
        model = wrap(lm, "bayes").fit([TEXTS[i] for i in others], [labels[i] for i in others])
        (zero_shot, one_shot), ids = prompt_ids(model, TEXTS[held]), label_ids(model, TEXTS[held])
        prior, *each = (slow.label_scores(lm, prompt, ids).log_softmax(0) for prompt in [zero_shot, *one_shot])
        return torch.stack(each).mean(0) - prior, prior

    evidence, prior = map(torch.stack, zip(*map(log_probabilities, range(6)), strict=True))
    targets = torch.tensor(["ab".index(label) for label in labels])

    def loss(beta):
        return torch.nn.functional.cross_entropy(prior + 6 * beta * evidence, targets, label_smoothing=2 / 8)

    best = min((6 ** (-step / 8) for step in range(9)), key=loss)
    assert wrap(lm, BayesAggregator(calibrate=False)).fit(TEXTS[:6], list(labels)).state_.beta == pytest.approx(best)


@pytest.mark.slow
def test_automatic_layer_has_the_least_leave_one_out_loss(monkeypatch):
    lm, labels = tiny_model(num_hidden_layers=10), ["a", "b"] * 3

    def loss(layer):
        total = 0
        for held in range(6):
            others = [i for i in range(6) if i != held]
            model = wrap(lm, MeanAggregator(layer=layer, calibrate=False))
            model.fit([TEXTS[i] for i in others], [labels[i] for i in others])
            total -= np.log(model.predict_proba([TEXTS[held]])[0, held % 2])
        return total

    def chosen(pull):
        monkeypatch.setattr("batchicl.aggregators.mean.PULL", pull)
        return wrap(lm, MeanAggregator(calibrate=False)).fit(TEXTS[:6], labels).state_.layer

    assert chosen(pull=0) == min([5, 6, 7, 8, 9], key=loss) != 7
    assert chosen(pull=1e3) == 7


@pytest.mark.parametrize("aggregator", [MeanAggregator(layer=2), BayesAggregator(beta=0.2)])
def test_calibration_removes_a_label_bias(aggregator):
    lm, labels = tiny_model("phi"), ["x", "z"] * 3  # its head has a bias
    fair = wrap(lm, aggregator).fit(TEXTS[:6], labels).predict_proba(QUERIES)
    lm.lm_head.bias.data[encode(" z")[-1]] += 10
    assert_allclose(wrap(lm, aggregator).fit(TEXTS[:6], labels).predict_proba(QUERIES), fair, atol=1e-4)
    uncalibrated = type(aggregator)(**vars(aggregator.config) | {"calibrate": False})
    assert wrap(lm, uncalibrated).fit(TEXTS[:6], labels).predict_proba(QUERIES)[:, 1].min() > 0.95


def test_unequal_class_sizes_do_not_decide(lm):
    texts, labels = TEXTS[:4], ["a", "a", "b", "b"]
    even = wrap(lm, MeanAggregator(layer=2)).fit(texts, labels).predict_proba(QUERIES)
    uneven = wrap(lm, MeanAggregator(layer=2)).fit(texts + texts[:2] * 4, labels + labels[:2] * 4)
    assert_allclose(uneven.predict_proba(QUERIES), even, atol=1e-4)


def examples_of(targets, text_ids=None):
    count = len(targets)
    queries = [Query((str(index),)) for index in range(count)]
    text_ids = torch.tensor(text_ids or range(count))
    return Examples(queries, torch.tensor(targets), torch.ones(count), text_ids, torch.arange(count), max(targets) + 1)


def test_a_held_out_example_meets_neither_itself_nor_its_duplicate():
    examples = examples_of([0, 0, 0, 1, 1], text_ids=[0, 0, 1, 2, 3])
    held = Holdout.of(examples, balance=True)
    own_texts = examples.text_ids[[int(query.fields[0]) for query in held.queries]]
    assert torch.equal(held.partner_shares == 0, own_texts[:, None] == examples.text_ids[held.partners])
    assert_allclose(held.partner_shares @ examples.targets[held.partners].float(), 0.5)
    assert Holdout.of(replace(examples, text_ids=torch.zeros(5)), balance=True) is None


def test_a_lone_example_does_not_tilt_the_bias():
    examples = examples_of([0, 1, 1, 1])
    held = Holdout.of(examples, balance=True)
    assert_allclose(held.weights @ held.partner_shares @ examples.targets[held.partners].float(), 0.5)


@pytest.mark.parametrize("classes", [2, 200])
def test_leave_one_out_is_bounded_and_covers_every_class(classes):
    held = Holdout.of(examples_of([index % classes for index in range(2000)]), balance=True)
    assert len(set(held.targets.tolist())) == classes
    assert (held.partner_shares > 0).sum() <= max(holdout.PAIRS, holdout.MIN_PARTNERS * classes)
