"""The reader's head works on cached features, with no pass of the LM."""

import torch
from numpy.testing import assert_allclose
from tiny import QUERIES, coded, wrap

from batchicl.protocol import Query
from batchicl.utils.feature_cache import FeatureCache


@torch.no_grad()
def test_a_fold_costs_no_pass_and_equals_a_fit_on_its_examples(lm, inputs_of):
    fit = wrap(lm, "reader:zero_shot").fit(*coded(18)).predictor_
    labelled = fit.aggregator.labelled_features(fit.state)
    kept, held = labelled.take(list(range(12))), labelled.features[12:]
    with inputs_of(lm) as calls:
        probabilities = fit.aggregator.fit_head(kept)[0].logits(held).softmax(1)

    fresh = wrap(lm, "reader:zero_shot").fit(kept.features.texts, fit.task.class_array()[kept.targets])
    assert calls == []
    assert_allclose(probabilities, fresh.predict_proba(held.texts), atol=1e-4)


@torch.no_grad()
def test_a_feature_cache_serves_a_later_fit(lm, inputs_of):
    model, cache, passes = wrap(lm, "reader:zero_shot").fit(*coded(6)), FeatureCache(), []
    for _ in range(2):
        fit = model.add_examples(*coded(3, start=10 + len(passes) * 3)).predictor_
        with inputs_of(lm) as calls:
            logits = fit.with_cache(cache).logits([Query((text,)) for text in QUERIES])
        passes.append(len(calls))

    assert passes[0] > passes[1] == 0
    assert_allclose(logits.softmax(1), model.predict_proba(QUERIES), atol=1e-4)
