"""Loading an LM from a folder or by name, and the published method's numbers on a real one."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from numpy.testing import assert_allclose
from peft import LoraConfig, get_peft_model
from tiny import LABELS, QUERIES, TEXTS, tiny_config, tiny_model, wrap
from transformers import AutoModelForCausalLM

from batchicl import AutoBatchICL
from batchicl.aggregators import MeanAggregator
from batchicl.wrappers.model import loading


def probabilities(model):
    return model.fit(TEXTS, LABELS).predict_proba(QUERIES)


@pytest.mark.parametrize("place", [{"device": "cpu"}, {"device_map": "auto"}, {"device_map": {"": "cpu"}}])
def test_a_local_folder(model_folder, place):
    model = AutoBatchICL.from_pretrained(model_folder, "mean", dtype="float32", **place)
    assert_allclose(probabilities(model), probabilities(wrap()), atol=1e-4)


def test_a_model_offloaded_to_disk(model_folder, tmp_path):
    device_map = {"model.embed_tokens": "disk", "model.layers": "disk", "lm_head": "disk"}
    device_map |= {"model.norm": "cpu", "model.rotary_emb": "cpu"}
    lm = AutoModelForCausalLM.from_pretrained(model_folder, device_map=device_map, offload_folder=tmp_path)
    assert_allclose(probabilities(wrap(lm)), probabilities(wrap()), atol=1e-4)


def test_a_lora_folder(model_folder, tmp_path):
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(model_folder), LoraConfig(init_lora_weights=False))
    adapted.save_pretrained(tmp_path)
    loaded = probabilities(AutoBatchICL.from_pretrained(tmp_path, "mean", dtype="float32"))
    assert_allclose(loaded, probabilities(wrap(adapted)), atol=1e-4)
    assert abs(loaded - probabilities(wrap())).max() > 0.01


def test_revision_and_token_reach_every_download(model_folder, monkeypatch):
    received = []
    for loader in (loading.AutoConfig, loading.AutoTokenizer, loading.AutoModelForCausalLM):

        def spy(name, _original=loader.from_pretrained, _name=loader.__name__, **options):
            received.append((_name, options.get("revision"), options.get("token")))
            return _original(name, **options)

        monkeypatch.setattr(loader, "from_pretrained", spy)
    AutoBatchICL.from_pretrained(model_folder, revision="v2", token="secret")
    assert set(received) == {(name, "v2", "secret") for name in ("AutoConfig", "AutoTokenizer", "AutoModelForCausalLM")}


def test_bad_settings_and_encoders_are_refused_before_weights_are_read(tmp_path):
    tiny_config("bert", is_decoder=False).save_pretrained(tmp_path)
    for options, message in [
        ({}, "not a causal"),
        ({"dtype": "int3"}, "dtype"),
        ({"device": "cuda:99"}, "not available"),
        ({"device": "cpu", "device_map": "auto"}, "not both"),
    ]:
        with pytest.raises(ValueError, match=message):
            AutoBatchICL.from_pretrained(tmp_path, **options)


@pytest.mark.parametrize(("cuda", "mps", "best"), [(True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")])
def test_the_best_device(monkeypatch, cuda, mps, best):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert loading.best_device().type == best


@pytest.mark.parametrize("fast", [True, False])
def test_bfloat16_only_where_it_is_fast_and_the_checkpoint_is_not_float16(monkeypatch, fast):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": fast})
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0) if fast else (7, 5))
    cpu, cuda = torch.device("cpu"), torch.device("cuda")
    assert loading.best_dtype(cpu) == loading.best_dtype(cuda) == (torch.bfloat16 if fast else torch.float32)
    assert [loading.best_dtype(place, torch.float16) for place in (cpu, cuda)] == [torch.float32, torch.float16]


def test_blocks_can_be_named_where_they_are_ambiguous(lm):
    lm.extras = torch.nn.ModuleList(torch.nn.Identity() for _ in range(4))
    with pytest.raises(ValueError, match="blocks="):
        wrap(lm)
    assert_allclose(probabilities(wrap(lm, blocks="model.layers")), probabilities(wrap(tiny_model())))


def assert_reproduces(path):
    """Check that the mean aggregator gives the probabilities of every run in a JSON file of Batch-ICL's outputs."""
    reference = json.loads(Path(path).read_bytes())
    loaded = AutoBatchICL.from_pretrained(reference["model"], dtype="float32")
    wording = {name: reference[name] for name in ("instruction", "template")}
    assert reference["runs"]
    for run in reference["runs"]:
        settings = {name: (reference | run)[name] for name in ("layer", "epochs", "site", "last_tokens")}
        model = AutoBatchICL(loaded.lm, loaded.tokenizer, MeanAggregator(**settings, calibrate=False))
        model.fit(*zip(*reference["examples"], strict=True), **wording, list_labels=False)
        assert model.route == "packed"
        assert_allclose(model.predict_proba(reference["queries"]), run["probabilities"], atol=1e-4)


@pytest.mark.slow
def test_batch_icl_still_gives_the_outputs_that_this_package_recorded():
    assert_reproduces(Path(__file__).with_name("batch_icl.json"))


@pytest.mark.slow
@pytest.mark.skipif(
    not os.environ.get("BATCHICL_REFERENCE"),
    reason="needs BATCHICL_REFERENCE to name a JSON file of outputs from the Batch-ICL authors' code",
)
def test_the_batch_icl_authors_outputs_are_reproduced():
    assert_reproduces(os.environ["BATCHICL_REFERENCE"])


def test_no_kernels_are_fetched(model_folder, monkeypatch):
    monkeypatch.setattr("transformers.modeling_utils.kernelize", lambda *_, **__: pytest.fail("kernels"), raising=False)
    assert not AutoBatchICL.from_pretrained(model_folder).lm.use_kernels


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "config.json"])
def test_a_truncated_file_of_the_lm_is_an_error_that_names_the_model(model_folder, tmp_path, name):
    path = shutil.copytree(model_folder, tmp_path / "cut") / name
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises((ValueError, OSError), match=r"cut.*(truncated|not a valid JSON)"):
        AutoBatchICL.from_pretrained(tmp_path / "cut")
