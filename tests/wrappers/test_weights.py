"""A checkpoint whose weights would be partly random is refused."""

import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from tiny import tiny_model, tiny_tokenizer

from batchicl import AutoBatchICL
from batchicl.utils.location import Location
from batchicl.wrappers.model.encoder import SentenceEncoder


def without(part):
    return lambda weights: {name: weight for name, weight in weights.items() if part not in name}


def compiled(weights):
    return {f"_orig_mod.{name}": weight for name, weight in weights.items()}


def reshaped(weights):
    return {name: weight[:-1] if "embed" in name and weight.ndim == 2 else weight for name, weight in weights.items()}


def changed_copy(folder, target, change):
    shutil.copytree(folder, target, dirs_exist_ok=True)
    save_file(change(load_file(folder / "model.safetensors")), target / "model.safetensors", {"format": "pt"})
    return target


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (compiled, "lacks .* before torch.compile"),
        (without("layers.1.mlp.up_proj"), "lacks 1 of the weights .* model.layers.1.mlp.up_proj.weight"),
        (reshaped, "does not fit its configuration: model.embed_tokens.weight has the shape"),
    ],
)
def test_an_lm_is_refused_in_a_few_words(model_folder, tmp_path, change, message):
    with pytest.raises(ValueError, match=message) as caught:
        AutoBatchICL.from_pretrained(changed_copy(model_folder, tmp_path, change))
    assert len(str(caught.value).replace(str(tmp_path), "")) < 300


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_tied_weight_is_needed_once(name, tmp_path):
    lm = tiny_model(name)
    lm.config.tie_word_embeddings = True
    lm.lm_head.weight = lm.get_input_embeddings().weight
    lm.save_pretrained(tmp_path / "whole")
    tiny_tokenizer().save_pretrained(tmp_path / "whole")
    loaded = AutoBatchICL.from_pretrained(
        changed_copy(tmp_path / "whole", tmp_path / "tied", without("lm_head")), dtype="float32"
    )
    assert torch.equal(loaded.lm.lm_head.weight, lm.lm_head.weight)
    embeddings = "wte" if name == "gpt2" else "embed_tokens"
    with pytest.raises(ValueError, match="lacks"):
        AutoBatchICL.from_pretrained(changed_copy(tmp_path / "tied", tmp_path / "neither", without(embeddings)))


def test_an_adapter_in_the_lms_folder_hides_nothing(model_folder, tmp_path):
    shutil.copytree(model_folder, tmp_path / "whole")
    get_peft_model(tiny_model(), LoraConfig()).save_pretrained(tmp_path / "whole")
    assert AutoBatchICL.from_pretrained(tmp_path / "whole").lm.peft_config
    with pytest.raises(ValueError, match="lacks 1 of"):
        AutoBatchICL.from_pretrained(changed_copy(tmp_path / "whole", tmp_path / "part", without("1.mlp.up_proj")))


@pytest.mark.parametrize("change", [compiled, reshaped, without("attention.self.query")])
def test_an_encoder_is_refused(encoder_folder, tmp_path, change):
    with pytest.raises(ValueError, match=r"lacks .* would be random"):
        SentenceEncoder(Location(str(changed_copy(encoder_folder, tmp_path, change))), torch.device("cpu"))


def test_an_encoder_needs_no_pooler(encoder_folder, tmp_path):
    folders = encoder_folder, changed_copy(encoder_folder, tmp_path, without("pooler"))
    whole, part = (SentenceEncoder(Location(str(folder)), torch.device("cpu")).embed(["a b"]) for folder in folders)
    assert torch.equal(whole, part)
