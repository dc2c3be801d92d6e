import json
import os
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from numpy.testing import assert_allclose, assert_array_equal
from peft import PeftModel
from safetensors.torch import load_file, save_file
from tiny import LABELS, QUERIES, TEXTS, tiny_model, tiny_tokenizer, trained_attention, with_lora, wrap

from batchicl import AutoBatchICL
from batchicl.aggregators import AttentionAggregator, MeanAggregator, ReaderAggregator

FORMAT_1 = Path(__file__).with_name("format_1")
load = AutoBatchICL.from_pretrained


@pytest.fixture
def base(model_folder):
    return load(model_folder, "mean", dtype="float32", progress=False)


@pytest.fixture
def saved(base, tmp_path):
    """With every kind of file."""
    model = wrap(with_lora(base.lm), trained_attention()).fit(TEXTS, LABELS)
    model.save_pretrained(tmp_path / "saved")
    return model, tmp_path / "saved"


def edit(folder, change):
    config = json.loads((folder / "batchicl_config.json").read_text())
    change(config)
    (folder / "batchicl_config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("name", ["mean", "bayes", "reader", "attention"])
def test_format_1_still_opens(name):
    """These files are never made again: they stand for what users have saved."""
    model = load(FORMAT_1 / name, base_model=FORMAT_1 / "base")
    expected = json.loads((FORMAT_1 / "expected.json").read_text())
    assert model.aggregator_.name == name
    assert model.classes_.tolist() == expected[name]["classes"]
    assert_allclose(model.predict_proba(expected["queries"]), expected[name]["probabilities"], atol=1e-3)


@pytest.mark.parametrize(
    "labels",
    [[True, False] * 2, [10, 2] * 2, ["1", "01"] * 2, [0.5, 2.0] * 2, np.int8([1, 0] * 2), np.float32([0.1, 0.2] * 2)],
    ids=repr,
)
def test_labels_keep_their_types_and_names(base, tmp_path, labels):
    base.fit(TEXTS[:4], labels, label_names={labels[0]: "praise"}).save_pretrained(tmp_path)
    loaded = load(tmp_path)
    assert loaded.classes_.dtype == base.classes_.dtype
    assert list(loaded.classes_) == list(base.classes_)
    assert loaded.prompts("Hi") == base.prompts("Hi")


def test_generation_with_several_fields_survives(base, tmp_path):
    texts = [{"b": text, "a": "é\n{x}"} for text in TEXTS[:3]]
    base.fit(texts, LABELS[:3], kind="generation").save_pretrained(tmp_path)
    assert load(tmp_path).generate(texts, 4) == base.generate(texts, 4)


def test_the_chosen_layer_is_kept_even_if_fit_would_now_choose_another(base, tmp_path):
    base.fit(TEXTS, LABELS).save_pretrained(tmp_path)
    assert base.state_.layer != 0
    edit(tmp_path, lambda config: config["aggregator"]["choices"].update(layer=0))
    assert load(tmp_path).state_.layer == 0


def test_a_saved_task_is_the_default_for_its_own_labels_only(base, tmp_path):
    base.fit(TEXTS, LABELS, instruction="Sort it.").save_pretrained(tmp_path, include_examples=False)
    assert not any(text.encode() in path.read_bytes() for text in TEXTS for path in tmp_path.iterdir())
    model = load(tmp_path)
    assert_array_equal(model.fit(TEXTS, LABELS).predict_proba(QUERIES), base.predict_proba(QUERIES))
    assert model.fit(TEXTS, LABELS, instruction="Mine.").prompts("")["zero_shot"].startswith("Mine.")
    assert model.fit(TEXTS[:2], ["x", "y"]).prompts("")["zero_shot"].startswith("Classify the text.")


def test_an_unfitted_model_saves_too(model_folder, tmp_path):
    load(model_folder).save_pretrained(tmp_path)
    assert load(tmp_path).fit(TEXTS, LABELS, kind="generation").aggregator_.name == "mean"


def test_the_adapter_comes_back_and_stock_peft_reads_it(saved):
    model, folder = saved
    assert_array_equal(load(folder).predict_proba(QUERIES), model.predict_proba(QUERIES))
    ids = torch.tensor([[5, 6, 7]])
    assert torch.equal(PeftModel.from_pretrained(tiny_model(), folder)(ids).logits, model.lm(ids).logits)
    assert not torch.allclose(tiny_model()(ids).logits, model.lm(ids).logits)


def test_a_save_interrupted_at_any_step_leaves_the_previous_one(saved, model_folder, monkeypatch):
    model, folder = saved
    (folder / "notes.txt").write_text("mine")
    other = load(model_folder, "reader").fit(TEXTS[:3], LABELS[:3])
    real = {name: getattr(os, name) for name in ("rename", "replace", "fsync")}
    for limit in count():
        calls = count()

        def failing(name, calls=calls, limit=limit):
            def call(*arguments):
                if next(calls) >= limit:
                    raise KeyboardInterrupt
                return real[name](*arguments)

            return call

        try:
            with monkeypatch.context() as patch:
                for name in real:
                    patch.setattr(os, name, failing(name))
                other.save_pretrained(folder)
            break
        except KeyboardInterrupt:
            assert_array_equal(load(folder).predict_proba(QUERIES[:1]), model.predict_proba(QUERIES[:1]))
    assert limit > 6
    assert load(folder).aggregator_.name == "reader"
    assert sorted(os.listdir(folder)) == [
        *("README.md", "batchicl_aggregator.safetensors", "batchicl_config.json", "batchicl_examples.json", "notes.txt")
    ]


def test_a_truncated_or_missing_file_is_named(saved):
    _, folder = saved
    files = [path for path in folder.iterdir() if path.name != "README.md"]
    assert len(files) == 5
    for path in files:
        content = path.read_bytes()
        path.write_bytes(content[:-9])
        with pytest.raises(ValueError, match=rf"{path.name}.* truncated"):
            load(folder)
        path.unlink()
        with pytest.raises(FileNotFoundError, match=f"{path.name} is missing"):
            load(folder)
        path.write_bytes(content)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda config: config.update(format=2), "format 2.*Upgrade"),
        (lambda config: config["aggregator"].update(name="os.system"), "unknown aggregator 'os.system'"),
        (lambda config: config["aggregator"]["options"].update(rank=3), "do not fit"),
        (lambda config: config["base_model"].update(name="/gone/away"), "base_model="),
    ],
)
def test_a_config_that_cannot_be_followed_says_why(saved, change, message):
    edit(saved[1], change)
    with pytest.raises(ValueError, match=message):
        load(saved[1])


def test_weights_for_another_base_model_are_refused_but_the_reader_moves(saved, base, tmp_path):
    retrained, shallow = tiny_model(), tiny_model(num_hidden_layers=3)
    retrained.model.layers[-1].self_attn.q_proj.weight.data.normal_()
    for lm, message in ((retrained, "other weights"), (shallow, "3 blocks")):
        lm.save_pretrained(tmp_path / "other")
        tiny_tokenizer().save_pretrained(tmp_path / "other")
        with pytest.raises(ValueError, match=f"another base model.*{message}"):
            load(saved[1], base_model=tmp_path / "other")
        with pytest.raises(ValueError, match="another base model"):
            wrap(lm, AttentionAggregator.from_pretrained(saved[1]))
    assert load(saved[1], dtype="bfloat16").lm.dtype == torch.bfloat16  # rounding is no other model
    wrap(aggregator="reader").fit(TEXTS, LABELS).save_pretrained(tmp_path / "reader")
    assert len(load(tmp_path / "reader", base_model=tmp_path / "other").predict(QUERIES)) == len(QUERIES)
    with pytest.raises(ValueError, match="not ReaderAggregator"):
        ReaderAggregator.from_pretrained(saved[1])


def test_lora_keys_that_match_nothing_are_an_error(saved):
    path = saved[1] / "adapter_model.safetensors"
    weights = load_file(path)
    save_file({key.replace("layers", "blocks"): value for key, value in weights.items()}, path)
    with pytest.raises(ValueError, match="match nothing"):
        load(saved[1])
    save_file(dict(list(weights.items())[1:]), path)
    with pytest.raises(ValueError, match="lacks 1 of its weights"):
        load(saved[1])


def test_an_unregistered_aggregator_is_not_saved_under_its_parents_name(base, tmp_path):
    with pytest.raises(ValueError, match="register"):
        base.with_aggregator(type("Mine", (MeanAggregator,), {})()).save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_card_keeps_text_as_text_and_keeps_edits(base, tmp_path):
    instruction = "```\n---\nlicense: mit\n<script>x</script> {{ 1 + 1 }}"
    base.fit(TEXTS, LABELS, instruction=instruction).save_pretrained(tmp_path)
    card = (tmp_path / "README.md").read_text()
    assert yaml.safe_load(card.split("---\n")[1]).keys() == {"library_name", "pipeline_tag", "tags"}
    assert [line[:4] for line in card.splitlines() if "<script>" in line] == ["    "]
    (tmp_path / "README.md").write_text("Mine")
    base.save_pretrained(tmp_path)
    assert (tmp_path / "README.md").read_text() == "Mine"
