"""The layers, contexts and tensor types of `latents`."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from tiny import LABELS, QUERIES, TEXTS, tiny_model, words, wrap

from batchicl import analysis
from batchicl.protocol import Query, Read

ASKED = QUERIES[:2]


@pytest.fixture(scope="module")
def model():
    return wrap().fit(TEXTS, LABELS)


def test_negative_layers_count_from_the_last_block(model):
    every = model.latents(ASKED)
    assert_array_equal(model.latents(ASKED, layers=[-1, 0, -4, 3]), every[:, :, [3, 0, 0, 3]])
    assert list(analysis.meta_gradients(model, ASKED, layers=np.array([-2]))["layer"]) == [2]


@pytest.mark.parametrize("context", ["zero_shot", "sequential"])
@torch.no_grad()
def test_a_context_gives_the_hidden_states_of_its_prompt(model, context):
    latents = model.latents(ASKED, layers=[-2], context=context)
    assert latents.shape == (2, 1, 2, 32)
    for text, found in zip(ASKED, latents, strict=True):
        prompt = model.prompts(text, sequential=True)[context]
        assert sum(example in prompt for example in TEXTS) == (len(TEXTS) if context == "sequential" else 0)
        states = model.lm(**model.tokenizer(prompt, return_tensors="pt"), output_hidden_states=True).hidden_states
        assert_allclose(found[0], states[-2][0, -2:], atol=1e-4)


@torch.no_grad()
def test_the_parallel_context_is_the_one_that_aggregators_run(model):
    queries = [Query((text,)) for text in ASKED]
    expected = model.predictor_.lm.run(queries, context="parallel", read=Read((3,), 2)).latents
    assert_allclose(model.latents(ASKED, [-1], context="parallel"), expected, atol=1e-4)


@pytest.mark.parametrize("context", ["parallel", "sequential"])
def test_neither_the_examples_order_nor_one_of_weight_0_changes_a_latent(model, context):
    expected = model.latents(ASKED, context=context)
    assert_array_equal(wrap().fit(TEXTS[::-1], LABELS[::-1]).latents(ASKED, context=context), expected)
    with_another = wrap().fit([*TEXTS, "One more."], [*LABELS, "praise"], [1] * len(TEXTS) + [0])
    assert_allclose(with_another.latents(ASKED, context=context), expected, atol=1e-4)


def test_examples_that_overflow_the_sequential_context_are_reported():
    small = wrap(tiny_model(max_position_embeddings=256)).fit([words(n, 8) for n in range(20)], ["a", "b"] * 10)
    with pytest.warns(UserWarning, match=r"room for only \d+ of the 20 examples"):
        small.latents(ASKED[:1], [0], context="sequential")


def test_tensors_hold_what_the_arrays_do(model):
    for read in (model.latents, model.latents_without_task):
        tensor = read(ASKED, return_tensors="pt")
        assert tensor.dtype == torch.float32 and not tensor.requires_grad
        assert torch.equal(tensor, torch.from_numpy(read(ASKED)))
    assert model.latents([], [0]).shape == (0, len(TEXTS), 1, 2, 32)
    assert model.latents([], [0], context="zero_shot").shape == (0, 1, 2, 32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": [-5]}, r"\[-5\] are out of range.*-4 to -1"),
        ({"layers": []}, "at least one block"),
        ({"layers": -1}, "layers must be a list"),
        ({"layers": [0.5]}, "whole number, not 0.5"),
        ({"last_tokens": 1.5}, "last_tokens must be a whole number"),
        ({"last_tokens": 0}, "at least 1"),
        ({"site": "mlp"}, "site must be one of"),
        ({"context": "few_shot"}, "context must be one of"),
        ({"return_tensors": "tf"}, "return_tensors must be one of"),
    ],
)
def test_a_bad_value_is_refused_before_the_lm_runs(model, options, message, inputs_of):
    with inputs_of(model.lm) as calls, pytest.raises(ValueError, match=message):
        model.latents(ASKED, **options)
    assert not calls
