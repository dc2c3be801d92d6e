"""Every architecture gets the route that we expect, and on it the plain route's results."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from peft import LoraConfig, PrefixTuningConfig, PromptTuningConfig, get_peft_model
from tiny import ARCHITECTURES, LABELS, QUERIES, TEXTS, WINDOW, architectures, tiny_model, tiny_tokenizer, wrap

from batchicl.aggregators import MeanAggregator
from batchicl.wrappers import engine
from batchicl.wrappers.routes import rules


def assert_matches_plain(lm, route="auto", **options):
    aggregator = MeanAggregator(layer=1, calibrate=False, **options)
    fast = wrap(lm, aggregator, route=route).fit(TEXTS[:3], LABELS[:3])
    # One prompt a batch, so that padding cannot hide in both.
    plain = wrap(lm, aggregator, route="plain", batch_tokens=1).fit(TEXTS[:3], LABELS[:3])
    queries = QUERIES[:3]
    assert len(tiny_tokenizer().encode(fast.prompts("")["zero_shot"])) > WINDOW
    expected = plain.latents(queries)
    assert_allclose(fast.latents(queries), expected, atol=1e-4 * max(1, np.abs(expected).max()))
    expected = plain.predict_proba(queries)
    assert_allclose(fast.predict_proba(queries), expected, atol=1e-4)
    assert_allclose(np.log(fast.predict_proba(queries)), np.log(expected), atol=2e-3)  # unlikely labels too

    for model in (fast, plain):
        model.fit(TEXTS[:2], LABELS[:2], kind="generation")
    assert fast.generate(queries[:2], 5) == plain.generate(queries[:2], 5)
    return fast


@pytest.mark.parametrize("name", architectures())
def test_architecture_matches_the_plain_route(name):
    model = assert_matches_plain(tiny_model(name))
    assert model.route == ARCHITECTURES[name][0], model.route_reason


@pytest.mark.parametrize("name", architectures())
def test_half_precision_noise_neither_hides_a_fault_nor_fakes_one(name):
    assert wrap(tiny_model(name).bfloat16()).route == ARCHITECTURES[name][0]


def test_every_type_that_the_rules_allow_is_tested():
    assert {name.partition("+")[0] for name in ARCHITECTURES} >= rules.SLIDING_TYPES | rules.RECURRENT_TYPES


@pytest.mark.parametrize("name", ["llama", "gpt2", "mistral"])
def test_a_packed_model_can_be_forced_onto_the_cached_route(name):
    assert assert_matches_plain(tiny_model(name), route="cached").route == "cached"


def test_a_route_that_cannot_serve_is_refused_with_the_reason():
    with pytest.raises(ValueError, match=r"cannot serve.*position ids"):
        wrap(tiny_model("bloom"), route="packed").fit(TEXTS, LABELS)


def test_the_trial_catches_what_the_rules_miss(lm):
    def ignore_positions(module, args, kwargs):
        kwargs.pop("position_ids", None)

    lm.register_forward_pre_hook(ignore_positions, with_kwargs=True)
    model = assert_matches_plain(lm)
    assert model.route == "cached"
    assert "differed" in model.route_reason


def test_a_window_slips_past_the_trial_and_so_needs_its_rule(monkeypatch):
    lm = tiny_model("gpt_neo", window_size=32)
    monkeypatch.setitem(engine._RULES, "packed", lambda backbone: None)
    assert wrap(lm).route == "packed"
    with pytest.raises(AssertionError):
        assert_matches_plain(lm)


def test_longrope_prompts_lie_on_both_sides_of_the_switch():
    model = wrap(tiny_model("phi3+longrope")).fit(TEXTS[:3], LABELS[:3])
    lengths = [len(tiny_tokenizer().encode(p)) for query in QUERIES[:3] for p in model.prompts(query)["one_shot"]]
    assert min(lengths) < rules.rope_switch(model.lm.config) < max(lengths)


@pytest.mark.parametrize(
    ("config", "route"),
    [
        (LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False), "packed"),
        (PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), "plain"),
        (PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), "plain"),
    ],
)
def test_peft_adapters_take_effect(config, route):
    adapted = get_peft_model(tiny_model(), config).eval()
    assert assert_matches_plain(adapted).route == route
    model = wrap(adapted).fit(TEXTS, LABELS)
    states = []
    with (
        torch.no_grad(),
        adapted.get_base_model().model.layers[1].register_forward_hook(lambda *a: states.append(a[2])),
    ):
        adapted(**tiny_tokenizer()(model.prompts("Hi")["one_shot"][0], return_tensors="pt"))
    assert_allclose(model.latents(["Hi"], [1])[0, 0, 0], states[0][0, -2:], atol=1e-4)


@pytest.mark.parametrize(
    "name", architectures(["llama", "gpt2", "opt", "gemma2", "olmo2", "mixtral", "bloom", "jamba"])
)
def test_post_attention_is_found_whatever_its_name(name):
    lm = tiny_model(name)
    assert_matches_plain(lm, site="post_attention", epochs=2)
    # At the last block nothing mixes tokens after that point, so one example's latent gives its own prediction.
    aggregator = MeanAggregator(layer=3, site="post_attention")
    written = wrap(lm, aggregator).fit(TEXTS[:1], LABELS[:1], kind="generation")
    prompt = tiny_tokenizer()(written.prompts("Hi")["one_shot"][0], return_tensors="pt")
    assert written.generate(["Hi"], 4) == [greedy(lm, prompt.input_ids, 4)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["gptj", "phi", "cohere", "gpt_neox", "falcon", "mamba"])
def test_blocks_with_no_point_after_attention_are_refused_at_fit(name, dtype):
    aggregator = MeanAggregator(layer=1, site="post_attention", calibrate=False)
    with pytest.raises(ValueError, match="site='block'"):
        wrap(tiny_model(name).to(dtype), aggregator).fit(TEXTS, LABELS)


@torch.no_grad()
def greedy(lm, input_ids, count):
    for _ in range(count):
        input_ids = torch.cat([input_ids, lm(input_ids).logits[:, -1:].argmax(-1)], 1)
    return tiny_tokenizer().decode(input_ids[0, -count:], skip_special_tokens=True).strip()
