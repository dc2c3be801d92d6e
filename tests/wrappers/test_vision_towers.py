"""A checkpoint that also reads images runs as its text model, whichever class an adapter or a save was made with."""

import pytest
import torch
from numpy.testing import assert_allclose
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from tiny import LABELS, QUERIES, TEXTS, WITH_TOWERS, tiny_model, tiny_with_tower, wrap, write_checkpoint
from transformers import AutoModelForImageTextToText

from batchicl import AutoBatchICL
from batchicl.train import train

FAMILIES = [pytest.param(name, marks=[] if name == "mistral3" else pytest.mark.slow) for name in WITH_TOWERS]


def load(folder, aggregator="auto"):
    return AutoBatchICL.from_pretrained(folder, aggregator, dtype="float32", progress=False)


def probabilities(model):
    return model.fit(TEXTS, LABELS).predict_proba(QUERIES)


def one_lora_step(checkpoint, labelled_file, output):
    """Train, and return the folder of the result with its adapter's weights."""
    data = [f"--data.file={labelled_file}", "--data.episodes=1", "--data.validation_episodes=1", "--data.queries=2"]
    trainer = [f"--trainer.default_root_dir={output}", "--trainer.accelerator=cpu", "--trainer.max_epochs=1"]
    train(["--config=lora", f"--model.base_model={checkpoint}", "--keep=last", *data, *trainer])
    return output / "model", load_file(output / "model" / "adapter_model.safetensors")


def adapted(lm, **settings):
    torch.manual_seed(1)
    return get_peft_model(lm, LoraConfig(r=2, init_lora_weights=False, **settings))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_fits_saves_loads_and_trains(name, labelled_file, tmp_path):
    whole = tiny_with_tower(name)
    checkpoint = write_checkpoint(whole, tmp_path / "lm")
    model = load(checkpoint, "mean")
    expected = probabilities(model)
    assert model.route == WITH_TOWERS[name][0], model.route_reason
    assert_allclose(expected, probabilities(wrap(whole, tokenizer=model.tokenizer, route="plain")), atol=1e-4)
    model.save_pretrained(tmp_path / "save")
    assert_allclose(load(tmp_path / "save").predict_proba(QUERIES), expected, atol=1e-5)

    folder, weights = one_lora_step(checkpoint, labelled_file, tmp_path / "run")
    assert any(weight.any() for key, weight in weights.items() if "lora_B" in key)
    trained = load(folder)
    assert trained.engine.backbone.adapters
    assert_allclose(probabilities(trained).sum(1), 1, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_lora_trains_no_tensor_of_the_tower(name, labelled_file, tmp_path):
    checkpoint = write_checkpoint(tiny_with_tower(name), tmp_path / "lm")
    _, weights = one_lora_step(checkpoint, labelled_file, tmp_path / "run")
    assert weights and all(".language_model.layers." in key for key in weights)


@pytest.mark.parametrize("name", [*FAMILIES[:2], *FAMILIES[3:]])
def test_a_save_of_the_whole_class_loads_with_its_idle_tensors(name, tmp_path):
    checkpoint = write_checkpoint(tiny_with_tower(name), tmp_path / "lm")
    lm = adapted(AutoModelForImageTextToText.from_pretrained(checkpoint), target_modules="all-linear")
    model = wrap(lm)
    expected = probabilities(model)
    model.save_pretrained(tmp_path / "save")
    assert any(".vis" in key for key in load_file(tmp_path / "save" / "adapter_model.safetensors"))
    assert_allclose(load(tmp_path / "save").predict_proba(QUERIES), expected, atol=1e-4)


def test_an_adapter_of_the_whole_class_fits_the_text_class(tmp_path):
    checkpoint = write_checkpoint(tiny_with_tower("qwen3_5"), tmp_path / "lm")
    lm = adapted(
        AutoModelForImageTextToText.from_pretrained(checkpoint),
        target_modules=r"model\.language_model\..*\.(up|down)_proj|.*visual.*qkv",
        alpha_pattern={r"language_model\.layers\.1\.mlp\.up_proj": 1},
        rank_pattern={"down_proj": 3},
    )
    lm.save_pretrained(tmp_path / "adapter")
    model = load(tmp_path / "adapter", "mean")
    assert type(model.engine.backbone.base).__name__ == "Qwen3_5ForCausalLM"
    assert_allclose(probabilities(model), probabilities(wrap(lm, tokenizer=model.tokenizer)), atol=1e-4)


@pytest.mark.parametrize("path", ["model.layers", "language_model.model.layers"])
def test_an_adapter_with_other_names_fits_the_whole_class(path, tmp_path):
    whole = tiny_with_tower("gemma3")
    checkpoint = write_checkpoint(whole, tmp_path / "lm")
    text = tiny_model("gemma3_text")
    text.model.load_state_dict(whole.model.language_model.state_dict())
    text.name_or_path = str(checkpoint)
    lm = adapted(text, target_modules=["q_proj", "v_proj"])  # the tower has modules of these names too
    lm.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    file = tmp_path / "adapter" / "adapter_model.safetensors"
    weights = {key.replace("model.layers", path): weight for key, weight in load_file(file).items()}
    save_file(weights, file)
    assert_allclose(probabilities(load(tmp_path / "adapter", "mean")), probabilities(wrap(lm)), atol=1e-4)

    weights.popitem()
    save_file(weights, file)
    with pytest.raises(ValueError, match="lacks 1 of its weights"), pytest.warns(UserWarning, match="missing"):
        load(tmp_path / "adapter")


def test_gemma_4_has_the_parallel_context():
    lm = tiny_with_tower("gemma4")
    packed, plain = (wrap(lm, "reader:parallel", route=route) for route in ("auto", "plain"))
    assert_allclose(probabilities(packed), probabilities(plain), atol=1e-4)
    assert packed.route == "packed" and packed.engine.why_not_parallel is None
