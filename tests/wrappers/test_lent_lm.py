"""`base_model=` takes a loaded LM, and leaves it as it was."""

import copy

import pytest
import torch
from numpy.testing import assert_allclose
from peft import LoraConfig, get_peft_model
from tiny import LABELS, QUERIES, TEXTS, tiny_model, tiny_tokenizer, with_lora, wrap
from transformers import AutoModelForCausalLM

from batchicl import AutoBatchICL


def saved(lm, folder, **options):
    model = wrap(lm, **options).fit(TEXTS, LABELS)
    model.save_pretrained(folder)
    return model.predict_proba(QUERIES)


def portrait(lm):
    weights = [(name, weight.requires_grad, weight.tolist()) for name, weight in lm.named_parameters()]
    return repr(lm), lm.config.to_dict(), sorted(vars(lm)), [module.training for module in lm.modules()], weights


def test_the_lm_itself_is_used_with_the_tokenizer_of_its_name(model_folder, tmp_path):
    lm = AutoModelForCausalLM.from_pretrained(model_folder)
    expected = saved(lm, tmp_path)
    model = AutoBatchICL.from_pretrained(tmp_path, base_model=lm, device="cpu", dtype="float32")
    assert model.lm is lm and model.base_model.name == str(model_folder)
    assert_allclose(model.predict_proba(QUERIES), expected, atol=1e-6)


def test_an_adapter_leaves_the_lm_alone_and_shares_its_weights(tmp_path):
    def base():
        return tiny_model(attention_bias=True).train()

    config = LoraConfig(r=2, target_modules=["q_proj"], bias="all", init_lora_weights=False)
    adapted = get_peft_model(base(), config)
    adapted.get_base_model().model.layers[0].self_attn.v_proj.bias.data += 1
    expected = saved(adapted, tmp_path)
    lm = base()
    before = portrait(lm)
    model = AutoBatchICL.from_pretrained(tmp_path, base_model=lm)  # it has no name, so the save has the tokenizer
    assert_allclose(model.predict_proba(QUERIES), expected, atol=1e-5)
    assert portrait(lm) == before
    assert model.lm.lm_head.weight.data_ptr() == lm.lm_head.weight.data_ptr()


def test_an_adapters_embeddings_leave_the_lm_alone(model_folder, tmp_path):
    adapted = with_lora(AutoModelForCausalLM.from_pretrained(model_folder))
    adapted.get_input_embeddings().weight.data.mul_(torch.linspace(0, 2, 32))
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    model = AutoBatchICL.from_pretrained(tmp_path / "adapter", "mean", dtype="float32").fit(TEXTS, LABELS)
    model.save_pretrained(tmp_path / "save")
    lm = AutoModelForCausalLM.from_pretrained(model_folder)
    before = portrait(lm)
    again = AutoBatchICL.from_pretrained(tmp_path / "save", base_model=lm)
    assert_allclose(again.predict_proba(QUERIES), model.predict_proba(QUERIES), atol=1e-5)
    assert portrait(lm) == before


def test_the_saves_adapter_takes_the_place_of_the_lms_own(tmp_path):
    expected = saved(with_lora(tiny_model()), tmp_path)
    lm = get_peft_model(tiny_model(), LoraConfig(target_modules=["k_proj"], init_lora_weights=False))
    before = portrait(lm)
    assert_allclose(AutoBatchICL.from_pretrained(tmp_path, base_model=lm).predict_proba(QUERIES), expected, atol=1e-5)
    assert portrait(lm) == before
    with pytest.raises(ValueError, match="another base model"):
        AutoBatchICL.from_pretrained(tmp_path, base_model=(tiny_model("mistral"), tiny_tokenizer()))


def test_a_pair_serves_an_lm_that_has_no_tokenizer(model_folder, tmp_path):
    template = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"
    tokenizer = tiny_tokenizer(chat_template=template)
    expected = saved(AutoModelForCausalLM.from_pretrained(model_folder), tmp_path / "save", tokenizer=tokenizer)
    assert not (tmp_path / "save" / "batchicl_tokenizer.json").exists()
    tiny_model().save_pretrained(tmp_path / "bare")
    lm = AutoModelForCausalLM.from_pretrained(tmp_path / "bare")
    with pytest.raises(ValueError, match=r"base_model=\(lm, tokenizer\)"):
        AutoBatchICL.from_pretrained(tmp_path / "save", base_model=lm)
    own = copy.deepcopy(tiny_tokenizer())
    model = AutoBatchICL.from_pretrained(tmp_path / "save", base_model=(lm, own))
    assert_allclose(model.predict_proba(QUERIES), expected, atol=1e-5)
    assert own.chat_template is None


def test_what_would_change_the_lm_or_is_no_lm_is_refused(lm, tmp_path):
    wrap(lm).save_pretrained(tmp_path)
    for options in ({"dtype": "int8"}, {"device_map": "auto"}, {"attn_implementation": "eager"}):
        with pytest.raises(ValueError, match=f"leave out {next(iter(options))}="):
            AutoBatchICL.from_pretrained(tmp_path, base_model=lm, **options)
    with pytest.raises(TypeError, match=r"a pair \(lm, tokenizer\), not .*, LlamaForCausalLM"):
        AutoBatchICL.from_pretrained(tmp_path, base_model=(tiny_tokenizer(), lm))
