"""The three calls through which the application, and any researcher, gets at the library's features."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from tiny import coded, words, wrap
from torch.nn.functional import normalize

from batchicl.aggregators import ReaderAggregator


@torch.no_grad()
def test_latents_without_a_task_are_those_of_the_plain_prompt(lm):
    model, texts = wrap(lm), [words(1, 5), words(2, 9)]
    latents = model.latents_without_task(texts)
    assert latents.shape == (2, 2, 9, lm.config.hidden_size) and not model.is_fitted

    states = []
    hook = model.engine.backbone.blocks[-1].register_forward_hook(lambda *call: states.append(call[-1]))
    prompts = model.fit(["x", "y"], ["a", "b"], list_labels=False).prompts(texts[1])
    lm(**model.tokenizer(prompts["zero_shot"], return_tensors="pt"))
    hook.remove()
    assert_allclose(latents[1, 0, -1], normalize(states[-1][0])[-1], atol=1e-4)
    assert_allclose(model.latents_without_task(texts[1:]), latents[1:], atol=1e-4)


def test_latents_without_a_task_take_several_fields_and_long_texts_and_refuse_none(lm):
    model = wrap(lm)
    pairs = [{"question": words(1, 3), "answer": words(2, 3_000)}]
    assert np.isfinite(model.latents_without_task(pairs)).all()
    with pytest.raises(ValueError, match="no texts"):
        model.latents_without_task([])


def test_token_embeddings_are_the_rows_of_the_lms_table(lm):
    model = wrap(lm)
    embeddings = model.token_embeddings()
    (tokens,) = embeddings.encode([words(3, 4)])
    assert tokens == model.tokenizer.encode(words(3, 4), add_special_tokens=False)
    assert_allclose(embeddings.look_up(tokens), lm.get_input_embeddings().weight[tokens].detach())


def test_cross_validated_logits_are_those_of_a_fit_without_the_example(lm):
    texts, labels = coded(9)
    reader = ReaderAggregator.from_pretrained(context="zero_shot")
    logits = wrap(lm, reader).fit([*texts, words(7, 4)], [*labels, "rare"]).cross_validated_logits()
    assert np.isnan(logits[-1]).all() and np.isfinite(logits[:-1]).all()

    without = wrap(lm, reader).fit([*texts[1:], words(7, 4)], [*labels[1:], "rare"])
    assert_allclose(np.exp(logits[:1]), without.predict_proba(texts[:1]), atol=1e-3)
