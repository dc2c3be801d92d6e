"""What the wrapper computes, and how little it computes."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import slow
import torch
from numpy.testing import assert_allclose
from peft import LoraConfig, get_peft_model
from tiny import LABELS, QUERIES, TEXTS, tiny_model, tiny_tokenizer, wrap

from batchicl.aggregators import MeanAggregator
from batchicl.auto import AutoBatchICL
from batchicl.lm_predictor import run_fit
from batchicl.protocol import Query
from batchicl.utils import progress
from batchicl.wrappers.text.tokenizer import common_prefix

encode = tiny_tokenizer().encode
FIXED = MeanAggregator(layer=1, calibrate=False)


def test_latents_are_block_outputs_in_the_callers_order(lm):
    model = wrap(lm).fit(TEXTS, LABELS)
    latents = model.latents(QUERIES, layers=[3, 0])
    assert latents.shape == (len(QUERIES), len(TEXTS), 2, 2, 32)
    for query, per_example in zip(QUERIES, latents, strict=True):
        for text, prompt, actual in zip(TEXTS, model.prompts(query)["one_shot"], per_example, strict=True):
            assert text in prompt
            assert_allclose(actual, slow.run(lm, encode(prompt))[1][[3, 0], -2:], atol=1e-4)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_the_one_shot_passes_equal_one_pass_under_a_block_diagonal_mask(name):
    lm = tiny_model(name)
    model = wrap(lm).fit(TEXTS[:4], LABELS[:4])
    prompts = [tuple(encode(prompt)) for prompt in model.prompts(QUERIES[0])["one_shot"]]
    instruction = len(common_prefix(prompts))
    blocks = [prompt[instruction:] for prompt in prompts]  # an example, then its copy of the query
    ids = [*prompts[0][:instruction], *(token for block in blocks for token in block)]
    positions = [*range(instruction), *(instruction + i for block in blocks for i in range(len(block)))]
    owner = torch.tensor([-1] * instruction + [n for n, block in enumerate(blocks) for _ in block])
    sees = ((owner[:, None] == owner) | (owner == -1)).tril()
    with torch.no_grad():
        hidden = lm(
            torch.tensor([ids]),
            position_ids=torch.tensor([positions]),
            attention_mask=torch.where(sees, 0, -1e9)[None, None],
            output_hidden_states=True,
        ).hidden_states[3][0]
    expected = torch.stack([hidden[owner == n][-2:] for n in range(len(blocks))])
    assert_allclose(model.latents(QUERIES[:1], layers=[2])[0, :, 0], expected, atol=1e-4)


def test_queries_behind_a_long_instruction_share_a_batch_row(lm, inputs_of):
    options = {"instruction": "Mind every word. " * 30}
    fast, plain = (wrap(lm, FIXED, route=route).fit(TEXTS, LABELS, **options) for route in ("packed", "plain"))
    with inputs_of(lm) as calls:
        probabilities = fast.predict_proba(QUERIES)
    assert calls[-1].shape[0] == 1
    assert_allclose(probabilities, plain.predict_proba(QUERIES), atol=1e-4)


def seen(calls, text):
    """Count how often a text occurs in the token ids that the LM was called with."""
    return sum(tiny_tokenizer().decode(batch_row).count(text) for ids in calls for batch_row in ids)


@pytest.mark.parametrize("route", ["packed", "cached"])
def test_an_example_is_encoded_once_while_the_instruction_stands(lm, inputs_of, route):
    with inputs_of(lm) as calls:
        model = wrap(lm, FIXED, route=route).fit(TEXTS[:3], LABELS[:3])
        assert seen(calls, TEXTS[1] + "\nLabel: praise") == 1
        model.add_examples(TEXTS[3:4], LABELS[3:4]).remove_examples([3]).predict(QUERIES)
        assert seen(calls, TEXTS[1] + "\nLabel: praise\n") == 1
        model.add_examples(["New"], ["other"])
        assert seen(calls, TEXTS[1] + "\nLabel: praise\n") == 2


def test_one_shot_passes_stop_early_and_only_needed_logits_are_computed(lm):
    model = wrap(lm, FIXED).fit(TEXTS[:4], ["x", "z", "x", "z"])
    passes, logits = [], []
    lm.model.layers[2].register_forward_hook(lambda *_: passes.append(1))
    lm.lm_head.register_forward_hook(lambda _, args, output: logits.append(output.shape[:-1].numel()))
    model.predict(QUERIES)
    assert len(passes) == 1  # the zero-shot one
    assert sum(logits) == len(QUERIES)


def test_batches_and_chunks_are_bounded(lm, inputs_of, monkeypatch):
    model = wrap(lm, FIXED, batch_tokens=100).fit(TEXTS, LABELS)
    expected = model.predict_proba(QUERIES)
    monkeypatch.setattr("batchicl.utils.chunks.PROMPTS_PER_CHUNK", 3 * len(TEXTS))
    chunks = []
    with inputs_of(lm) as calls, FIXED.register_forward_pre_hook(lambda _, args: chunks.append(len(args[2]))):
        assert_allclose(model.predict_proba(QUERIES * 5), np.tile(expected, (5, 1)), atol=1e-4)
    assert max(ids.numel() for ids in calls) <= 100
    assert max(chunks) == 3


@pytest.mark.parametrize(("every_step", "batch_rows"), [(True, [3, 1] * 4), (False, [1] * 4)])
def test_decoding_runs_one_token_a_step(lm, inputs_of, every_step, batch_rows):
    model = wrap(lm, MeanAggregator(layer=1, every_step=every_step)).fit(TEXTS[:3], LABELS[:3], kind="generation")
    with inputs_of(lm) as calls:
        model.generate(QUERIES[:1], 5)
    assert [ids.shape for ids in calls[-len(batch_rows) :]] == [(count, 1) for count in batch_rows]


@pytest.mark.parametrize("route", ["packed", "cached"])
def test_gradients_reach_an_adapter_through_the_examples(route):
    lm = get_peft_model(tiny_model(), LoraConfig(init_lora_weights=False))
    weights = [weight for weight in lm.parameters() if weight.requires_grad]

    def gradients(route):
        model = wrap(lm, MeanAggregator(layer=2, site="post_attention"), route=route).fit(TEXTS[:4], LABELS[:4])
        fit = run_fit(model.engine, model.aggregator_, model._predictor.task)  # with gradients
        return torch.autograd.grad(fit.logits([Query(("Hi",))])[0, 0], weights)

    torch.testing.assert_close(gradients(route), gradients("plain"), atol=1e-3, rtol=1e-3)


def test_half_precision_keeps_close_labels_apart():
    lm = tiny_model("gpt2", tie_word_embeddings=False)
    # All logits get a large part in common, as in GPT-2.
    lm.transformer.ln_f.weight.data[0] = 0
    lm.transformer.ln_f.bias.data[0] = 32
    lm.lm_head.weight.data[:, 0] = 32
    exact = wrap(lm, FIXED).fit(TEXTS[:2], ["a", "b"]).predict_proba(QUERIES)
    assert_allclose(wrap(lm.bfloat16(), FIXED).fit(TEXTS[:2], ["a", "b"]).predict_proba(QUERIES), exact, atol=0.03)


def test_threads_that_share_a_model_do_not_meet_each_others_hooks(lm):
    models = [wrap(lm, MeanAggregator(layer=layer)).fit(TEXTS[:4], LABELS[:4]) for layer in (0, 2)]
    calls = [lambda model=model: model.predict_proba(QUERIES) for model in models]
    calls.append(lambda: lm(torch.tensor([[5, 6, 7]])).logits.detach().numpy())
    expected = [call() for call in calls]
    start = threading.Barrier(3)

    def repeat(call):
        start.wait()
        return [call() for _ in range(8)]

    with ThreadPoolExecutor(3) as pool:
        results = pool.map(repeat, calls)
    for repeats, reference in zip(results, expected, strict=True):
        assert_allclose(repeats, [reference] * 8, atol=1e-4)


@pytest.mark.parametrize("enabled", [True, False])
def test_long_work_shows_progress(lm, capsys, monkeypatch, enabled):
    monkeypatch.setattr(progress, "SECONDS_BEFORE_SHOWING", 0)
    AutoBatchICL(lm, tiny_tokenizer(), "mean", progress=enabled).fit(TEXTS, LABELS).predict(QUERIES)
    shown = capsys.readouterr().err
    assert ("Encoding" in shown, "Predicting" in shown) == (enabled, enabled)
    assert "Running" not in shown.partition("Predicting")[2]  # which would be a second bar
