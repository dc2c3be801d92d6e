import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.torch import load_file
from tiny import LABELS, QUERIES, TEXTS, trained_attention
from training import train

from batchicl import AutoBatchICL

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("name", ["mean", "bayes", "reader", "attention"])
def test_each_aggregator_agrees_with_the_cpu_and_runs_in_bfloat16(model_folder, tmp_path, name):
    def fitted(device, dtype, step=1):
        aggregator = trained_attention() if name == "attention" else name
        model = AutoBatchICL.from_pretrained(model_folder, aggregator, device=device, dtype=dtype)
        return model.fit(TEXTS[::step], LABELS[::step])

    expected = fitted("cpu", "float32").predict_proba(QUERIES)
    assert_allclose(fitted("cuda", "float32").predict_proba(QUERIES), expected, atol=1e-3)
    half = fitted("cuda", "bfloat16")
    assert abs(half.predict_proba(QUERIES) - expected).mean() < 0.1
    assert_array_equal(fitted("cuda", "bfloat16", -1).predict_proba(QUERIES), half.predict_proba(QUERIES))
    half.save_pretrained(tmp_path)
    assert_array_equal(AutoBatchICL.from_pretrained(tmp_path).predict_proba(QUERIES), half.predict_proba(QUERIES))


@pytest.mark.parametrize("config", ["lora", "attention"])
def test_a_training_step_with_lora(model_folder, labelled_file, tmp_path, config):
    settings = {"model.base_model": str(model_folder), "data.file": str(labelled_file), "model.lora": {"r": 2}}
    settings |= {"data.episodes": 1, "data.validation_episodes": 1}
    assert train(config, tmp_path, **settings, **{"trainer.accelerator": "gpu", "trainer.precision": "bf16-mixed"}) == 0
    adapter = load_file(tmp_path / "model/adapter_model.safetensors")
    assert any(weight.any() for key, weight in adapter.items() if "lora_B" in key)
