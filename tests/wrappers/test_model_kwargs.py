"""Keywords for transformers: what reaches it, what a save remembers, and what is refused."""

import json
import shutil

import kernels
import pytest
import torch
from numpy.testing import assert_allclose
from safetensors.torch import save_file
from tiny import LABELS, QUERIES, TEXTS, tiny_model, wrap, write_checkpoint
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, FineGrainedFP8Config
from transformers.integrations import hub_kernels
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from batchicl import AutoBatchICL
from batchicl.app.cli.main import main
from batchicl.wrappers.model import hub_code

HUB_KERNEL = "kernels-community/flash-attn2"
ROPE = {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}


def load(folder, **options):
    return AutoBatchICL.from_pretrained(folder, "mean", dtype="float32", progress=False, **options)


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def remembered(folder):
    return json.loads((folder / "batchicl_config.json").read_text())["settings"].get("model_kwargs")


def save_with(model_folder, folder, model_kwargs):
    load(model_folder).save_pretrained(folder)
    edit_json(folder / "batchicl_config.json", lambda config: config["settings"].update(model_kwargs=model_kwargs))
    return folder


def with_settings(checkpoint, folder, **settings):
    edit_json(shutil.copytree(checkpoint, folder) / "config.json", lambda config: config.update(settings))
    return folder


@pytest.fixture(autouse=True)
def downloads(monkeypatch):
    """The kernels that were asked for. None is fetched."""
    asked = []

    def download(name, **_):
        asked.append(name)
        raise FileNotFoundError(name)

    monkeypatch.setattr(hub_kernels, "get_kernel_hub", download)
    monkeypatch.setattr(kernels, "get_kernel", download)
    return asked


def test_a_save_remembers_what_bears_on_the_answers(model_folder, tmp_path):
    incidental = {"max_memory": {"cpu": "1GB"}, "offload_folder": tmp_path / "offload", "device_map": "auto"}
    model = load(model_folder, attn_implementation="eager", rope_parameters=ROPE, **incidental).fit(TEXTS, LABELS)
    expected = model.predict_proba(QUERIES)
    assert abs(expected - wrap().fit(TEXTS, LABELS).predict_proba(QUERIES)).max() > 0.01
    model.save_pretrained(tmp_path / "save")
    assert remembered(tmp_path / "save") == {"attn_implementation": "eager", "rope_parameters": ROPE}
    again = load(tmp_path / "save")
    assert again.lm.config._attn_implementation == "eager"
    assert_allclose(again.predict_proba(QUERIES), expected, atol=1e-6)
    config = load(tmp_path / "save", attn_implementation="sdpa").lm.config
    assert (config._attn_implementation, config.rope_parameters) == ("sdpa", ROPE)


def test_the_attention_of_an_lm_that_was_passed_in_is_remembered_unless_it_is_the_default(model_folder, tmp_path):
    for kernel, expected in (("eager", {"attn_implementation": "eager"}), ("sdpa", None)):
        wrap(AutoModelForCausalLM.from_pretrained(model_folder, attn_implementation=kernel)).save_pretrained(tmp_path)
        assert remembered(tmp_path) == expected


def test_a_setting_that_a_save_cannot_hold_is_reported(model_folder, tmp_path):
    with pytest.warns(UserWarning, match="cannot hold this model's rms_norm_eps"):
        load(model_folder, rms_norm_eps=0.1).save_pretrained(tmp_path)
    assert remembered(tmp_path) is None


@pytest.mark.parametrize(
    ("keyword", "advice"),
    [
        ("quantisation_config", "'quantization_config'"),
        ("batch_token", "'batch_tokens'"),
        ("torch_dtype", "dtype="),
        ("load_in_4bit", "BitsAndBytesConfig"),
        ("xyzzy", "no setting of a llama"),
    ],
)
def test_a_misspelt_keyword(model_folder, keyword, advice):
    with pytest.raises(TypeError, match=f"{keyword}.*{advice}"):
        load(model_folder, **{keyword: True})


@pytest.mark.parametrize(
    "model_kwargs",
    [
        {"trust_remote_code": True},
        {"token": "secret"},
        {"offload_folder": "elsewhere"},
        {"variant": "../other"},
        {"attn_implementation": HUB_KERNEL},
        {"quantization_config": {"quant_method": "gptq", "dataset": "c4"}},
    ],
)
def test_a_save_can_set_only_a_few_keywords(model_folder, tmp_path, model_kwargs):
    with pytest.raises(ValueError, match=f"batchicl_config.json.*{next(iter(model_kwargs))}"):
        load(save_with(model_folder, tmp_path, model_kwargs), trust_remote_code=True)


@pytest.mark.parametrize("kernel", ["flash_attention_2", "flex_attention"])
def test_a_save_opens_without_its_attention_kernel(model_folder, tmp_path, downloads, kernel):
    with pytest.warns(UserWarning, match=f"{kernel}, which cannot run here"):
        model = load(save_with(model_folder, tmp_path, {"attn_implementation": kernel}), device="cpu")
    assert model.lm.config._attn_implementation == "sdpa" and not downloads


@pytest.mark.parametrize(
    "settings",
    [
        {"attn_implementation": HUB_KERNEL},
        {"attn_implementation": "flash_attention_4"},
        {"experts_implementation": "sonicmoe"},
        {"quantization_config": {"quant_method": "eetq"}},
    ],
)
def test_neither_a_keyword_nor_a_checkpoint_fetches_a_kernel(model_folder, tmp_path, downloads, settings):
    with pytest.raises(ValueError, match=r"kernel from the Hub.*trust_remote_code"):
        load(model_folder, **settings)
    with pytest.raises(ValueError, match=r"kernel from the Hub.*trust_remote_code"):
        load(with_settings(model_folder, tmp_path / "lm", **settings))
    assert not downloads


def test_with_trust_a_kernel_is_fetched(model_folder, downloads):
    with pytest.raises(ValueError, match="flash-attn2"):
        load(model_folder, attn_implementation=HUB_KERNEL, trust_remote_code=True)
    assert downloads == [HUB_KERNEL]


def test_mxfp4_is_expanded_unless_it_is_trusted(tmp_path, monkeypatch, downloads):
    monkeypatch.setattr("transformers.quantizers.quantizer_mxfp4.is_triton_available", lambda *_: True)
    lm = tiny_model("gpt_oss", intermediate_size=32)
    weights = lm.state_dict()
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        weights[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 123, dtype=torch.uint8)
    lm.config.quantization_config = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    save_file(weights, write_checkpoint(lm, tmp_path) / "model.safetensors", {"format": "pt"})
    with pytest.warns(UserWarning, match="mxfp4.*expanded"):
        model = load(tmp_path)
    assert len(model.fit(TEXTS, LABELS).predict(QUERIES)) == len(QUERIES) and not downloads
    with pytest.raises((FileNotFoundError, ValueError)):
        load(tmp_path, trust_remote_code=True).fit(TEXTS, LABELS)
    assert downloads


def test_fp8_is_expanded_where_a_gpu_would_fetch_its_kernel(tmp_path, monkeypatch, downloads):
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)  # as on an H100
    lm = tiny_model()
    weights = lm.state_dict()
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        rows, columns = weights[name].shape
        codes = (weights[name] * 2).to(torch.float8_e4m3fn)
        weights[name].copy_(codes.float() / 2)
        weights |= {name: codes, f"{name}_scale_inv": torch.full((rows // 16, columns // 16), 0.5)}
    expected = wrap(lm).fit(TEXTS, LABELS).predict_proba(QUERIES)
    lm.config.quantization_config = FineGrainedFP8Config(weight_block_size=(16, 16))
    save_file(weights, write_checkpoint(lm, tmp_path) / "model.safetensors", {"format": "pt"})
    with pytest.warns(UserWarning, match="fp8.*expanded"):
        model = load(tmp_path)
    assert_allclose(model.fit(TEXTS, LABELS).predict_proba(QUERIES), expected, atol=1e-4)
    assert not downloads


def test_code_that_asks_for_a_kernel_by_itself_is_refused_only_while_loading(downloads):
    with hub_code.refusing_downloads():
        from kernels import get_kernel

        for request in (get_kernel, hub_kernels.get_kernel):
            with pytest.raises(ValueError, match="trust_remote_code"):
                request(HUB_KERNEL)
    assert not downloads
    with pytest.raises(FileNotFoundError):
        get_kernel(HUB_KERNEL)


@pytest.mark.parametrize("cause", ["'vit'", "'blip-2'", "GGUF", "bitsandbytes"])
def test_what_is_unsupported_gets_one_line(cause, model_folder, labelled_file, tmp_path, monkeypatch, capsys):
    folder = tmp_path / "lm"
    if cause == "GGUF":
        folder.mkdir()
        (folder / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    elif cause == "bitsandbytes":
        monkeypatch.setattr("transformers.quantizers.quantizer_bnb_4bit.is_bitsandbytes_available", lambda *_: False)
        with_settings(model_folder, folder, quantization_config={"quant_method": cause, "load_in_4bit": True})
    else:
        CONFIG_MAPPING[cause.strip("'")]().save_pretrained(folder)
    files = [f"--examples={labelled_file}", f"--input={labelled_file}", f"--output={tmp_path / 'out.csv'}"]
    capsys.readouterr()
    assert main(["predict", f"--model={folder}", *files]) == 2
    (line,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error:")]
    assert cause in line.replace(str(folder), "") and len(line.replace(str(folder), "")) < 250
