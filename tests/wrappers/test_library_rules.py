"""What the code assumes of torch, transformers, PEFT, Lightning and sentence-transformers."""

import copy
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from numpy.testing import assert_allclose
from sentence_transformers import SentenceTransformer
from tiny import LABELS, QUERIES, TEXTS, tiny_model, tiny_tokenizer, wrap
from training import train

from batchicl.auto import AutoBatchICL
from batchicl.train.through_lm.adapter import AdapterModule
from batchicl.utils.location import Location
from batchicl.wrappers.model import int8
from batchicl.wrappers.model.backbone import Backbone
from batchicl.wrappers.model.encoder import SentenceEncoder

TURNS = "{% for m in messages %}<|turn|>{{ m.role }}REPLY{{ m.content }}<|end|>{% endfor %}"


def prompt_under(template):
    return (
        wrap(tokenizer=tiny_tokenizer(chat_template=template), chat=True)
        .fit(["A", "B"], [0, 1])
        .prompts("Q")["zero_shot"]
    )


def test_a_template_gets_the_same_date_every_day():
    template = "{{ strftime_now('%d %b %Y') if strftime_now is defined }}" + TURNS + "<|turn|>assistantREPLY"
    assert prompt_under(template).startswith("26 Jul 2024<|turn|>")


@pytest.mark.parametrize(
    ("before_reply", "to_generate", "cue"),
    [
        (" final:", "", " final:"),
        ("\n", "\n<think>\n", "\n"),
        ("\n", "\n<think>\n\n</think>\n", "\n<think>\n\n</think>\n"),
    ],
)
def test_the_cue_is_where_a_reply_can_stand(before_reply, to_generate, cue):
    template = TURNS.replace("REPLY", f"{{{{ {before_reply!r} }}}}") + f"<|turn|>assistant{{{{ {to_generate!r} }}}}"
    assert prompt_under(template).endswith(f"<|turn|>assistant{cue}")


@pytest.fixture
def cudnn_flags(monkeypatch):
    flags, attend = [], torch.nn.functional.scaled_dot_product_attention

    def noted(*arguments, **keywords):
        flags.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*arguments, **keywords)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noted)
    return flags


@pytest.mark.slow
def test_cudnn_is_kept_out_of_attention_also_where_blocks_run_again(cudnn_flags, model_folder, labelled_file, tmp_path):
    settings = {"model.base_model": str(model_folder), "data.file": str(labelled_file), "data.episodes": 1}
    assert train("lora", tmp_path, **settings, **{"model.gradient_checkpointing": True}) == 0
    assert set(cudnn_flags) == {False} and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_interrupted_training_fails_and_says_how_to_resume(
    number, model_folder, labelled_file, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(AdapterModule, "on_train_batch_end", lambda *_: os.kill(os.getpid(), number))
    settings = {"model.base_model": str(model_folder), "data.file": str(labelled_file), "data.episodes": 3}
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        assert train("lora", tmp_path, **settings) == 128 + number
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert "run the same command again" in capsys.readouterr().err and not (tmp_path / "model").exists()


@pytest.mark.parametrize("option", [{"lora_dropout": 0.1}, {"init_lora_weights": "pissa"}])
def test_lora_options_that_would_not_work_are_refused(option, labelled_file, tmp_path, capsys):
    try:
        status = train("lora", tmp_path, **{"data.file": str(labelled_file), "model.lora": option})
    except SystemExit as stop:
        status = stop.code
    assert status == 2 and next(iter(option)) in capsys.readouterr().err


@pytest.mark.parametrize("change", ["prompt", "chat"])
def test_an_encoder_embeds_as_its_own_library_does(change, encoder_folder, tmp_path):
    folder = shutil.copytree(encoder_folder, tmp_path / "encoder")
    if change == "chat":
        (folder / "chat_template.jinja").write_text("[CLS]{% for m in messages %}{{ m.content }}[SEP]{% endfor %}")
    else:
        SentenceTransformer(str(folder), prompts={"query": "query ", "document": "passage "}).save(str(folder))
    theirs = SentenceTransformer(str(folder)).encode_query(TEXTS, normalize_embeddings=True)
    ours, plain = (SentenceEncoder(Location(str(place)), torch.device("cpu")) for place in (folder, encoder_folder))
    assert_allclose(ours.embed(TEXTS), theirs, atol=1e-5)
    assert ours.fingerprint() != plain.fingerprint()


def test_a_special_token_in_a_text_stays_text_for_the_encoder(encoder_folder):
    embeddings = SentenceEncoder(Location(str(encoder_folder)), torch.device("cpu")).embed(["a [SEP] b", "a [ sep ] b"])
    assert_allclose(*embeddings, atol=1e-5)


def test_a_model_fitted_on_json_can_be_copied():
    model = wrap(aggregator="nearest").fit(TEXTS[:2], [{"a": True}, {"a": False}])
    assert copy.deepcopy(model).generate(QUERIES[:2]) == model.generate(QUERIES[:2])


def test_soft_capping_makes_the_attention_kernel_part_of_a_models_identity():
    def identities(name):
        models = [tiny_model(name), tiny_model(name)]
        models[0].config._attn_implementation_internal, models[1].config._attn_implementation_internal = "eager", "sdpa"
        return {json.dumps(wrap(model).engine.identity()) for model in models}

    assert (len(identities("gemma2")), len(identities("llama"))) == (2, 1)


@pytest.mark.skipif(not int8.can_run(torch.device("cpu")), reason="needs AVX2")
@pytest.mark.filterwarnings("ignore:Few of this")
@pytest.mark.parametrize("name", ["mamba", "jamba", "rwkv"])
def test_int8_leaves_alone_the_layers_whose_weights_are_read(name):
    model = tiny_model(name, num_hidden_layers=2).requires_grad_(False)
    Backbone(model).convert_to_int8()
    assert model(torch.tensor([[5, 6, 7]])).logits.isfinite().all()


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs Linux")
def test_a_loaded_model_keeps_no_file_of_its_save_mapped(model_folder, tmp_path):
    AutoBatchICL.from_pretrained(model_folder).fit(TEXTS, LABELS).save_pretrained(tmp_path)
    loaded = AutoBatchICL.from_pretrained(tmp_path)
    assert len(loaded.examples_) == len(TEXTS) and str(tmp_path) not in Path("/proc/self/maps").read_text()
