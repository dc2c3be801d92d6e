"""A save must lead to the LM that it was made with, and a trained aggregator must not be tested on its own rows."""

import json
import warnings

import lightning
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from tiny import LABELS, QUERIES, TEXTS, coded, tiny_tokenizer
from transformers import AutoModelForCausalLM

from batchicl import AutoBatchICL, analysis
from batchicl.train import LMModule, TextEpisodes


def test_an_lm_that_was_changed_in_memory_is_not_replaced_by_its_checkpoint(model_folder, tmp_path):
    lm = AutoModelForCausalLM.from_pretrained(model_folder)
    with torch.no_grad():
        lm.model.layers[0].mlp.up_proj.weight.mul_(1.0001)
    model = AutoBatchICL(lm, tiny_tokenizer(), "mean").fit(TEXTS, LABELS)
    with pytest.warns(UserWarning, match="a save does not hold them"):
        model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="weights had been changed"):
        AutoBatchICL.from_pretrained(tmp_path)
    loaded = AutoBatchICL.from_pretrained(tmp_path, base_model=lm)
    assert_allclose(loaded.predict_proba(QUERIES), model.predict_proba(QUERIES), atol=1e-5)


def test_rounding_an_lm_is_no_change(model_folder, tmp_path):
    lm = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.bfloat16).float()
    with warnings.catch_warnings(action="error", category=UserWarning):
        AutoBatchICL(lm, tiny_tokenizer(), "mean").save_pretrained(tmp_path)
    assert AutoBatchICL.from_pretrained(tmp_path).aggregator.name == "mean"


def test_a_loaded_lm_is_no_name(model_folder):
    with pytest.raises(TypeError, match=r"AutoBatchICL\(lm, tokenizer\)"):
        AutoBatchICL.from_pretrained(AutoModelForCausalLM.from_pretrained(model_folder))


def test_a_short_run_validates_and_its_portable_aggregator_knows_its_lm_and_rows(model_folder, tmp_path):
    def table(count, start=0):
        return pd.DataFrame(dict(zip(["text", "label"], coded(count, start=start), strict=True)))

    start = AutoBatchICL.from_pretrained(model_folder, progress=False)
    module = LMModule(start, aggregator="attention")
    trainer = lightning.Trainer(max_steps=2, default_root_dir=tmp_path, num_sanity_val_steps=0)
    trainer.fit(module, TextEpisodes(table(18), validation_episodes=1, shots=(1, 1), max_classes=2, queries=2))
    assert "validation/log_loss" in trainer.callback_metrics

    aggregator = module.to_model().aggregator
    aggregator.save_pretrained(tmp_path / "saved")
    config = json.loads((tmp_path / "saved/batchicl_config.json").read_text())
    assert config["base_model"]["name"] == str(model_folder)
    assert "batchicl_trained_rows.json" not in config["files"]

    folder = tmp_path / "task"
    folder.mkdir()
    (folder / "task.json").write_text("{}")
    table(6, start=100).to_json(folder / "train.jsonl", orient="records", lines=True)
    table(18).to_json(folder / "test.jsonl", orient="records", lines=True)
    for model, method in [(start, aggregator), (start.with_aggregator(aggregator), "auto")]:
        with pytest.warns(UserWarning, match="Leaving out 12 test rows"):
            analysis.evaluate(folder, model, [method], shots=1, draws=1)
