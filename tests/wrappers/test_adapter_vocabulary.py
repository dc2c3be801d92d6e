"""An adapter brings its own tokenizer, added tokens and chat template, and a save keeps them."""

import copy
import warnings
from pathlib import Path

import pytest
import torch
from numpy.testing import assert_allclose
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from tiny import LABELS, TEXTS, VOCABULARY, tiny_model, tiny_tokenizer, with_lora, wrap, write_checkpoint
from transformers import AutoModelForCausalLM

from batchicl import AutoBatchICL

TEMPLATE = "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}<|turn|>assistant\n"
QUERIES = ["My <sku> broke.", "Is it late?"]


def load(folder, aggregator="mean", **options):
    return AutoBatchICL.from_pretrained(folder, aggregator, dtype="float32", progress=False, **options)


def probabilities(model):
    return model.fit(TEXTS, LABELS).predict_proba(QUERIES)


def with_added_token(checkpoint, rows=VOCABULARY + 1, **settings):
    tokenizer = copy.deepcopy(tiny_tokenizer(chat_template=TEMPLATE))
    tokenizer.add_tokens(["<sku>"])
    lm = AutoModelForCausalLM.from_pretrained(checkpoint)
    torch.manual_seed(2)
    lm.resize_token_embeddings(rows, mean_resizing=False)
    lm.get_input_embeddings().weight.data[VOCABULARY:].normal_()
    settings = {"target_modules": ["q_proj"]} | settings
    return get_peft_model(lm, LoraConfig(r=2, init_lora_weights=False, **settings)), tokenizer


@pytest.mark.parametrize(
    ("tied", "settings"),
    [
        (True, {}),
        (False, {"rows": VOCABULARY + 16}),
        (False, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (False, {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}),
        (True, {"trainable_token_indices": [VOCABULARY]}),
    ],
)
def test_added_tokens_load_and_are_saved(tied, settings, tmp_path):
    checkpoint = write_checkpoint(tiny_model(tie_word_embeddings=tied), tmp_path / "lm")
    lm, tokenizer = with_added_token(checkpoint, **settings)
    lm.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path / "adapter")
    by_hand = wrap(lm, tokenizer=tokenizer, chat=True)
    expected = probabilities(by_hand)
    loaded = load(tmp_path / "adapter", chat=True)
    assert_allclose(probabilities(loaded), expected, atol=1e-4)
    for model in (by_hand, loaded):
        model.save_pretrained(tmp_path / "save")
        assert_allclose(load(tmp_path / "save").predict_proba(QUERIES), expected, atol=1e-4)


def test_added_tokens_without_embeddings_give_the_same_answers_at_each_load(model_folder, tmp_path):
    lm, tokenizer = with_added_token(model_folder)
    lm.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    tokenizer.save_pretrained(tmp_path / "adapter")
    model = load(tmp_path / "adapter")
    expected = probabilities(model)
    assert_allclose(probabilities(load(tmp_path / "adapter")), expected, atol=1e-6)
    model.save_pretrained(tmp_path / "save")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Fitting again")
        assert_allclose(load(tmp_path / "save").predict_proba(QUERIES), expected, atol=1e-5)


def test_a_lone_chat_template_is_used_and_the_base_embeddings_are_not_saved(model_folder, tmp_path):
    with_lora(AutoModelForCausalLM.from_pretrained(model_folder)).save_pretrained(tmp_path / "adapter")
    (tmp_path / "adapter" / "chat_template.jinja").write_text(TEMPLATE)
    model = load(tmp_path / "adapter", chat=True).fit(TEXTS, LABELS)
    assert "<|turn|>" in model.prompts("Hi")["zero_shot"]
    model.save_pretrained(tmp_path / "save")
    assert all("lora_" in key for key in load_file(tmp_path / "save" / "adapter_model.safetensors"))
    assert load(tmp_path / "save").prompts("Hi") == model.prompts("Hi")


def test_resized_embeddings_without_an_adapter_are_reported_at_the_save(model_folder, tmp_path):
    lm, tokenizer = with_added_token(model_folder)
    with pytest.warns(UserWarning, match="resized.*base_model="):
        wrap(lm.unload(), tokenizer=tokenizer).save_pretrained(tmp_path)


FROM_THE_HUB = """
import pytest
from batchicl import AutoBatchICL

for offline in (False, True):
    model = AutoBatchICL.from_pretrained("team/adapter", "mean", local_files_only=offline)
    assert model.tokenizer.tokenize("<sku>") == ["<sku>"] and "<|turn|>" in model.tokenizer.chat_template
with pytest.raises(ValueError, match="GGUF"):
    AutoBatchICL.from_pretrained("team/for-llama-cpp", "mean")
"""


@pytest.mark.slow
def test_on_the_hub_an_adapter_has_its_tokenizer_and_gguf_is_named(hub, model_folder, tmp_path):
    lm, tokenizer = with_added_token(model_folder)
    lm.peft_config["default"].base_model_name_or_path = "team/base"
    lm.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path / "adapter")
    hub.serve_folder("team/base", model_folder)
    hub.serve_folder("team/adapter", tmp_path / "adapter")
    hub.commit("team/for-llama-cpp", {"model.gguf": b"GGUF"})
    hub.python(FROM_THE_HUB, cwd=Path(__file__).parents[2])
