"""The explanations of single answers, and the uncertainty that is shown beside them."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import entr, logit, rel_entr
from tiny import coded, coded_sets, words, wrap

from batchicl import analysis
from batchicl.studies import bootstrap

TEXTS, LABELS = coded(12)


def test_it_names_the_nearest_examples_and_the_words_that_decided():
    model, text = wrap(aggregator="reader").fit(TEXTS, LABELS), "oh my password reset now"
    why, known = analysis.explain(model, [text, TEXTS[5]], count=2)
    assert (why.prediction, why.words[0].label) == ("login", "login")
    assert why.words[0].words in ("password", "reset")
    whole, short = logit(model.predict_proba([text, "oh my reset now"])[:, 1])
    assert_allclose({effect.words: effect.nats for effect in why.words}["password"], whole - short, atol=1e-3)
    assert [each.example for each in why.examples] == analysis.nearest_examples(model, [text], 2)["example"][0].tolist()
    assert all((each.text, each.label) == (TEXTS[each.example], LABELS[each.example]) for each in why.examples)
    assert known.words == [] and known.confidence >= 0.99


def test_with_several_labels_each_word_names_the_label_that_it_moved():
    model = wrap(aggregator="reader").fit(*coded_sets(24))
    (why,) = analysis.explain(model, ["hm invoice charged parcel courier"])
    assert why.prediction == ["billing", "shipping"]
    moved = {effect.words: effect.label for effect in why.words}
    assert (moved["invoice"], moved["courier"]) == ("billing", "shipping")


@pytest.mark.parametrize("aggregator", ["reader", "bayes"])
@pytest.mark.slow
def test_users_text_is_escaped_and_a_long_one_costs_few_passes(aggregator):
    nasty = "<script>x</script> \x1b[2J \u202e $a$\nnext"
    model = wrap(aggregator=aggregator).fit([nasty + "!", "fine"], ["<b>\x07", "ok"])
    found = analysis.explain(model, [nasty, words(0, 70)], count=5)
    assert all(line.isprintable() for line in repr(found).split("\n"))
    assert "\\x1b[2J" in str(found)
    page = found._repr_html_()
    assert "&lt;script&gt;" in page and "<script" not in page and "<b>" not in page
    assert len(found[0].examples) == 2 and 16 < len(found[1].words) <= 32


@pytest.mark.slow
def test_uncertainty_agrees_with_the_confidence_beside_it():
    model, texts = wrap(aggregator="reader").fit(TEXTS, LABELS), [*coded(3, start=50)[0], "hm", "password courier"]
    found = analysis.uncertainty(model, texts)
    assert_allclose(found["total_entropy"], entr(model.predict_proba(texts)).sum(1), atol=1e-4)
    fit = model.predictor_
    weights = torch.cat([fit.examples.weights[None], bootstrap.resampled_weights(fit.examples, 32, seed=0)])
    with torch.no_grad():
        logits = fit.collect(fit.aggregator.reweighted(fit.lm, fit.state, fit.examples, weights), texts, "").double()
    resamples = bootstrap.centred_on(logits[:, 0], logits[:, 1:]).numpy()
    divergence = rel_entr(resamples, model.predict_proba(texts)[:, None]).sum(2).mean(1)  # its other definition
    assert_allclose(found["mutual_information"], divergence, atol=1e-3)
    assert np.all(found["mutual_information"] > 0)
