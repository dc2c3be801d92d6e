"""The real huggingface_hub client against a stand-in on loopback."""

import json

from tiny import TEXTS, tiny_model, tiny_tokenizer

START = """
from numpy.testing import assert_array_equal
from tiny import *

def fitted():
    base = AutoBatchICL.from_pretrained("team/base", dtype="float32")
    model = wrap(with_lora(base.lm), trained_attention())
    return model.fit(TEXTS, LABELS, instruction="Sort it.", label_names={"praise": "thanks"})
"""
WITHOUT_EXAMPLES = """
model = fitted()
model.push_to_hub("team/private-rows")
loaded = AutoBatchICL.from_pretrained("team/private-rows")
assert not hasattr(loaded, "classes_")
assert_array_equal(loaded.fit(TEXTS, LABELS).predict_proba(QUERIES), model.predict_proba(QUERIES))
"""
WITH_EXAMPLES = """
model = fitted()
commit = model.push_to_hub("team/shared", include_examples=True).rpartition("/")[2]
model.push_to_hub("team/shared")
assert not hasattr(AutoBatchICL.from_pretrained("team/shared"), "classes_")
loaded = AutoBatchICL.from_pretrained("team/shared", revision=commit)
assert_array_equal(loaded.predict_proba(QUERIES), model.predict_proba(QUERIES))
"""


def test_a_push_leaves_out_the_examples_and_loads_by_name(hub, model_folder):
    commit = hub.serve_folder("team/base", model_folder)
    assert "examples were not uploaded" in hub.python(START + WITHOUT_EXAMPLES).stderr
    assert not any(text.encode() in hub.received for text in TEXTS)
    files = hub.files("team/private-rows")
    assert {name.rpartition(".")[2] for name in files} == {"json", "safetensors", "md"}
    assert sum(map(len, files.values())) < (model_folder / "model.safetensors").stat().st_size / 5
    assert json.loads(files["batchicl_config.json"])["base_model"]["revision"] == commit
    assert json.loads(files["adapter_config.json"])["base_model_name_or_path"] == "team/base"
    assert b"base_model: team/base" in files["README.md"]


def test_examples_go_when_asked_and_a_later_push_removes_them(hub, model_folder, tmp_path):
    hub.serve_folder("team/base", model_folder)
    assert "stay in the history" in hub.python(START + WITH_EXAMPLES).stderr
    _, first, second = hub.history["team/shared"].values()
    assert set(first) - set(second) == {"batchicl_examples.json"}
    assert not any(text.encode() in first["README.md"] for text in TEXTS)

    # The base model moves on, and the saved one still gets the commit that it was made with.
    tiny_model(num_hidden_layers=2).save_pretrained(tmp_path / "newer")
    tiny_tokenizer().save_pretrained(tmp_path / "newer")
    hub.serve_folder("team/base", tmp_path / "newer")
    hub.python(START + 'assert AutoBatchICL.from_pretrained("team/shared").lm.config.num_hidden_layers == 4')
