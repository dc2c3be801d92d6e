"""The real huggingface_hub client against a stand-in on loopback."""

import json

import pytest
from tiny import LABELS, TEXTS, tiny_model, tiny_tokenizer, with_lora

from batchicl import AutoBatchICL

START = """
import pytest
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_examples_go_when_asked_and_a_later_push_removes_them(hub, model_folder, tmp_path):
    hub.serve_folder("team/base", model_folder)
    assert "stay in the history" in hub.python(START + WITH_EXAMPLES).stderr
    _, first, second = hub.history["team/shared"].values()
    assert set(first) - set(second) == {"batchicl_examples.json", "batchicl_state.safetensors"}
    assert not any(text.encode() in first["README.md"] for text in TEXTS)

    # The base model moves on, and the saved one still gets the commit that it was made with.
    tiny_model(num_hidden_layers=2).save_pretrained(tmp_path / "newer")
    tiny_tokenizer().save_pretrained(tmp_path / "newer")
    hub.serve_folder("team/base", tmp_path / "newer")
    hub.python(START + 'assert AutoBatchICL.from_pretrained("team/shared").lm.config.num_hidden_layers == 4')


OTHER_PEOPLES = """
with_adapter, without = fitted(), AutoBatchICL.from_pretrained("team/base").fit(TEXTS[:2], LABELS[:2])
with pytest.raises(ValueError, match="exists and is public"):
    with_adapter.push_to_hub("team/public", private=True, include_examples=True)
with pytest.raises(FileExistsError, match="did not write"):
    with_adapter.push_to_hub("team/theirs")
without.push_to_hub("team/theirs")
for model in (with_adapter, without):
    model.push_to_hub("team/new", private=True)
"""


@pytest.mark.slow
def test_a_push_neither_publishes_what_was_to_be_private_nor_harms_another_adapter(hub, model_folder):
    theirs = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"theirs"}
    hub.serve_folder("team/base", model_folder)
    hub.commit("team/public", {})
    hub.commit("team/theirs", theirs)
    hub.python(START + OTHER_PEOPLES)
    assert len(hub.history["team/public"]) == 1
    assert not any(text.encode() in hub.received for text in TEXTS)
    assert hub.files("team/theirs").items() > theirs.items()
    assert "team/new" in hub.private
    assert "adapter_config.json" not in hub.files("team/new")  # its own is removed


FAILING = """
import time
time.sleep = lambda seconds: None  # between the client's retries
for name, status in (("busy", 503), ("limited", 429)):
    with pytest.raises(OSError, match=f"team/{name}: the Hub answered {status} for batchicl_config.json"):
        AutoBatchICL.from_pretrained(f"team/{name}")
with pytest.raises(OSError, match="team/none: .*no such model"):
    AutoBatchICL.from_pretrained("team/none")
"""


@pytest.mark.slow
def test_only_no_such_file_means_a_plain_lm(hub, model_folder):
    for name, status in (("busy", 503), ("limited", 429)):
        hub.serve_folder(f"team/{name}", model_folder)
        hub.failing[f"{name}/resolve/main/batchicl_config.json"] = status
    hub.python(START + FAILING)


ELSEWHERE = """
where = {"cache_dir": "cache", "dtype": "float32"}
base = AutoBatchICL.from_pretrained("team/many", subfolder="small", **where).fit(TEXTS, LABELS)
saved = AutoBatchICL.from_pretrained("team/many", subfolder="saved", base_model=BASE, **where)
base.save_pretrained("again")
for model in (saved, AutoBatchICL.from_pretrained("again", **where)):
    assert_array_equal(model.predict_proba(QUERIES), base.predict_proba(QUERIES))
adapted = AutoBatchICL.from_pretrained("team/lora", **where)
assert adapted.lm.peft_config and adapted.lm.name_or_path == "team/base"
"""


@pytest.mark.slow
def test_a_subfolder_and_another_cache_serve_online_offline_and_with_the_hub_down(hub, model_folder, tmp_path):
    for part in (tiny_model(), tiny_tokenizer()):
        part.save_pretrained(tmp_path / "many/small")
    model = AutoBatchICL.from_pretrained(model_folder, dtype="float32").fit(TEXTS, LABELS)
    model.save_pretrained(tmp_path / "many/saved")
    model.lm.name_or_path = "team/base"
    with_lora(model.lm).save_pretrained(tmp_path / "lora", save_embedding_layers=False)
    for name, folder in {"many": tmp_path / "many", "lora": tmp_path / "lora", "base": model_folder}.items():
        hub.serve_folder(f"team/{name}", folder)
    code = START + ELSEWHERE.replace("BASE", repr(str(model_folder)))
    hub.python(code, tmp_path)
    assert not list(hub.home.glob("hub/models--*"))

    hub.requests.clear()
    hub.python(code.replace('"cache",', '"cache", "local_files_only": True,'), tmp_path)
    assert not hub.requests
    hub.failing[""] = 0
    assert "loaded from the cache" in hub.python(code, tmp_path).stderr
    assert len(hub.requests) == 4  # one for each model, with no retries


PINNED = """
from transformers import AutoTokenizer
AutoModelForCausalLM.from_pretrained("team/base")
lm = AutoModelForCausalLM.from_pretrained("team/base", revision=COMMIT)
model = wrap(lm, tokenizer=AutoTokenizer.from_pretrained("team/base")).fit(TEXTS, LABELS)
model.save_pretrained("saved")
assert_array_equal(AutoBatchICL.from_pretrained("saved").predict_proba(QUERIES), model.predict_proba(QUERIES))
"""


@pytest.mark.slow
def test_an_lm_that_the_caller_loaded_is_saved_with_its_own_commit(hub, model_folder, tmp_path):
    commit = hub.serve_folder("team/base", model_folder)
    newer = tiny_model()
    newer.model.layers[1].mlp.up_proj.weight.data.neg_()
    for part in (newer, tiny_tokenizer()):
        part.save_pretrained(tmp_path / "newer")
    hub.serve_folder("team/base", tmp_path / "newer")
    hub.python(START + PINNED.replace("COMMIT", repr(commit)), tmp_path)
    assert json.loads((tmp_path / "saved/batchicl_config.json").read_bytes())["base_model"]["revision"] == commit


@pytest.mark.slow
def test_a_new_repo_is_private_unless_told_otherwise(hub, model_folder):
    hub.serve_folder("team/base", model_folder)
    hub.python(
        START + "model = fitted()\nmodel.push_to_hub('team/ours')\nmodel.push_to_hub('team/open', private=False)"
    )
    assert hub.private == {"team/ours"} and "README.md" in hub.files("team/open")
