import errno
import json
import os
import shutil
import stat
import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import count, product
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from numpy.testing import assert_allclose, assert_array_equal
from peft import PeftModel
from safetensors.torch import load_file, save_file
from tiny import LABELS, QUERIES, TEXTS, tiny_model, tiny_tokenizer, trained_attention, with_lora, wrap
from torch.testing import assert_close

from batchicl import AutoBatchICL, Student
from batchicl.aggregators import AttentionAggregator, MeanAggregator, ReaderAggregator, registry

FORMAT_1 = Path(__file__).parent.with_name("format_1")
load = AutoBatchICL.from_pretrained


@pytest.fixture
def base(model_folder):
    return load(model_folder, "mean", dtype="float32", progress=False)


@pytest.fixture
def saved(base, tmp_path):
    """Save a model that has every kind of file."""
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


@pytest.mark.filterwarnings("ignore:Fitting again")  # as it will once the libraries or the features change
@pytest.mark.parametrize("name", ["trained", "several", "attention", "json"])
def test_format_2_still_opens(name):
    folder = FORMAT_1.with_name("format_2")
    model, expected = (
        load(folder / name, base_model=FORMAT_1 / "base"),
        json.loads((folder / "expected.json").read_text()),
    )
    queries, expected = expected["queries"], expected[name]
    if name == "json":
        assert model.generate(queries) == expected["answers"]
        return
    assert model.classes_.tolist() == expected["classes"]
    assert_allclose(model.predict_proba(queries), expected["probabilities"], atol=1e-3)
    if name == "trained":
        assert_allclose(model.in_scope(queries), expected["in_scope"], atol=1e-3)
        assert model.predict([*queries, "qq zz zz"], abstain=True).tolist() == expected["abstaining"]


@pytest.mark.filterwarnings("ignore:Fitting again")
@pytest.mark.parametrize(
    ("number", "name"),
    [
        *product([3], ["calibrated", "several", "pairs", "student", "student_with_encoder", "spans", "json"]),
        *product([4], ["student", "spans"]),
        *product([5], ["student", "mixture"]),
    ],
)
def test_formats_3_to_5_still_open(number, name):
    folder = FORMAT_1.with_name(f"format_{number}")
    model = (
        Student.from_pretrained(folder / name)
        if "student" in name
        else load(folder / name, base_model=FORMAT_1 / "base", encoder=folder / "encoder" if name == "pairs" else None)
    )
    saved = json.loads((folder / "expected.json").read_text())
    queries, expected = saved[name].get("queries", saved["queries"]), saved[name]
    if name == "json":
        assert model.generate(saved["spans"]["queries"]) == expected["answers"]
    elif name == "spans":
        found = model.extract(expected["queries"])
        assert [[[span["text"], span["label"]] for span in row] for row in found] == expected["spans"]
    else:
        assert model.classes_.tolist() == expected["classes"]
        tolerance = 2e-2 if "encoder" in name else 1e-3  # int8 rounds otherwise on another CPU
        assert_allclose(model.predict_proba(queries), expected["probabilities"], atol=tolerance)
    if name == "calibrated":
        assert_allclose(model.in_scope(queries), expected["in_scope"], atol=1e-3)
        assert model.predict(queries, abstain=True).tolist() == expected["abstaining"]


@torch.no_grad()
def test_a_format_4_save_keeps_its_mixture_and_gives_its_shares_on_request():
    folder = FORMAT_1.with_name("format_4_unlabelled")
    saved = json.loads((folder / "expected.json").read_text())
    shifted, skewed = (load(folder / name, base_model=FORMAT_1 / "base") for name in ("shifted", "skewed"))
    queries = shifted.state_.featuriser.of_texts(shifted.predictor_.lm, [(text,) for text in saved["queries"]])
    assert_allclose(shifted.state_.head.mixture.scores(queries), saved["shifted"]["mixture_scores"], atol=1e-2)
    assert not skewed.predictor_.log_prior.any()
    skewed.fit_task(skewed.predictor_.task.with_domain(prior="unlabelled"))
    assert_allclose(skewed.predict_proba(saved["queries"]), saved["skewed"]["probabilities"], atol=1e-3)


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
    with pytest.warns(UserWarning, match="saved with this model"):
        assert_array_equal(model.fit(TEXTS, LABELS).predict_proba(QUERIES), base.predict_proba(QUERIES))
    assert model.fit(TEXTS, LABELS, instruction="Mine.").prompts("")["zero_shot"].startswith("Mine.")
    assert model.fit(TEXTS[:2], ["x", "y"]).prompts("")["zero_shot"].startswith("Classify the text.")


def test_an_unfitted_model_saves_too(model_folder, tmp_path):
    load(model_folder).save_pretrained(tmp_path)
    assert load(tmp_path).fit(TEXTS, LABELS, kind="generation").aggregator_.name == "nearest"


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
        *("README.md", "batchicl_aggregator.safetensors", "batchicl_config.json", "batchicl_examples.json"),
        *("batchicl_state.safetensors", "notes.txt"),
    ]


def test_a_truncated_or_missing_file_is_named(saved):
    _, folder = saved
    files = [path for path in folder.iterdir() if path.name not in ("README.md", "batchicl_state.safetensors")]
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
        (lambda config: config.update(format=99), "format 99.*Upgrade"),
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
    edit(saved[1], lambda config: config.update(checksums={}))
    weights = load_file(path)
    save_file({key.replace("layers", "blocks"): value for key, value in weights.items()}, path)
    with pytest.raises(ValueError, match="match nothing"):
        load(saved[1])
    save_file(dict(list(weights.items())[1:]), path)
    with pytest.raises(ValueError, match="lacks 1 of its weights"):
        load(saved[1])


def test_an_unregistered_aggregator_is_not_saved_under_its_parents_name(base, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "REGISTRY", dict(registry.REGISTRY))
    with pytest.raises(ValueError, match="register"):
        base.with_aggregator(type("mean", (MeanAggregator,), {})()).save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
    mine = type("Mine", (MeanAggregator,), {"__module__": __name__})
    with pytest.warns(UserWarning, match="source of Mine cannot be found"):
        base.with_aggregator(mine()).save_pretrained(tmp_path)
    assert type(load(tmp_path).aggregator) is mine


def test_the_card_keeps_text_as_text_and_keeps_edits(base, tmp_path):
    instruction = "```\n---\nlicense: mit\n<script>x</script> {{ 1 + 1 }}"
    base.fit(TEXTS, LABELS, instruction=instruction).save_pretrained(tmp_path)
    card = (tmp_path / "README.md").read_text()
    assert yaml.safe_load(card.split("---\n")[1]).keys() == {"library_name", "pipeline_tag", "tags"}
    assert [line[:4] for line in card.splitlines() if "<script>" in line] == ["    "]
    (tmp_path / "README.md").write_text("Mine")
    base.save_pretrained(tmp_path)
    assert (tmp_path / "README.md").read_text() == "Mine"


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_save_killed_at_any_step_leaves_no_examples_after_one_without_them(saved, base, tmp_path, monkeypatch):
    """A copy of the folder at each rename is what a kill there would leave."""
    model, leftovers, replace = saved[0], [], os.replace

    def copying(*arguments):
        leftovers.append(shutil.copytree(tmp_path / "work", tmp_path / f"killed {len(leftovers)}"))
        replace(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copying)
        model.save_pretrained(tmp_path / "work")
        model.save_pretrained(tmp_path / "work")
    assert len(leftovers) > 12
    base.fit(TEXTS, LABELS)
    for folder in leftovers:
        assert any(TEXTS[0].encode() in content for content in contents(folder).values())
        base.save_pretrained(folder, include_examples=False)
        assert sorted(os.listdir(folder)) == ["README.md", "batchicl_config.json"]


def test_files_that_no_save_lists_are_neither_removed_nor_overwritten(saved, base, tmp_path):
    theirs = {
        name: b"theirs" for name in ("adapter_config.json", "adapter_model.safetensors", "batchicl_examples.json")
    }
    folder = tmp_path / "shared"
    folder.mkdir()
    for name, content in theirs.items():
        (folder / name).write_bytes(content)
    for _ in range(2):
        base.save_pretrained(folder)
    before = contents(folder)
    assert all(before[Path(name)] == content for name, content in theirs.items())
    with pytest.raises(FileExistsError, match="did not write"):
        saved[0].save_pretrained(folder)
    assert contents(folder) == before


def test_a_model_may_be_saved_into_its_own_adapters_folder(model_folder, tmp_path):
    with_lora(load(model_folder, dtype="float32").lm).save_pretrained(tmp_path)
    load(tmp_path, "mean", dtype="float32").fit(TEXTS, LABELS).save_pretrained(tmp_path)
    assert load(tmp_path).lm.peft_config


def test_new_files_follow_the_umask_and_replaced_ones_keep_their_mode(saved, tmp_path):
    umask = os.umask(0o027)
    try:
        saved[0].save_pretrained(tmp_path / "new")
        (tmp_path / "new/batchicl_examples.json").chmod(0o600)
        saved[0].save_pretrained(tmp_path / "new")
    finally:
        os.umask(umask)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "new").iterdir()}
    assert modes.pop("batchicl_examples.json") == 0o600
    assert list(modes.values()) == [0o640] * 6


def test_a_full_disk_is_named_and_costs_nothing(saved, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = contents(saved[1])
    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.raises(OSError, match=r"No space left.*saved"):
        saved[0].save_pretrained(saved[1])
    assert contents(saved[1]) == before


@pytest.mark.parametrize("name", ["batchicl_aggregator.safetensors", "adapter_model.safetensors"])
def test_weights_overwritten_with_zeros_are_refused(saved, name):
    path = saved[1] / name
    path.write_bytes(path.read_bytes()[:-64] + bytes(64))
    with pytest.raises(ValueError, match=f"{name}.*checksum"):
        load(saved[1])


def places(data, path=()):
    for key, value in data.items():
        yield (*path, key)
        if isinstance(value, dict) and key not in ("options", "choices", "checksums", "made_with"):
            yield from places(value, (*path, key))


@pytest.mark.parametrize("name", ["batchicl_config.json", "batchicl_examples.json"])
def test_any_missing_or_mistyped_key_is_named(saved, name):
    path = saved[1] / name
    config = saved[1] / "batchicl_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"checksums": {}}))
    original = path.read_text()
    for *parents, key in places(json.loads(original)):
        later = "unlabelled_summary", "off_topic", "prior", "calibration", "descriptions", "schema", "training", "state"
        later += (
            "subfolder",
            "sketches",
            "picked",
            "places",
            "confirmed",
            "default_encoder",
            "student",
            "label_order",
            "columns",
            "levels",
            "origins",
            "list_labels",
            "kinds",
            "code",
            "lm_was_changed",
        )
        optional = key in ("written_by", "architecture", *later) or parents == ["settings"]
        for missing in () if key == "written_by" else (False,) if optional else (False, True):
            section = data = json.loads(original)
            for parent in parents:
                section = section[parent]
            section.pop(key) if missing else section.update({key: {"labels": 1, "prior": 1}.get(key, [[[]]])})
            path.write_text(json.dumps(data))
            with pytest.raises(ValueError, match=f"{name} is damaged: .*{key}"):
                load(saved[1])
    for content in ("{}", "[]", "[" * 2000 + "]" * 2000):
        path.write_text(content)
        with pytest.raises(ValueError, match=f"{name} is .*damaged"):
            load(saved[1])


@pytest.mark.parametrize("options", [{"rank": "8"}, {"speed": 1}])
def test_options_that_the_aggregator_cannot_take_are_damage(saved, options):
    edit(saved[1], lambda config: config["aggregator"]["options"].update(options))
    with pytest.raises(ValueError, match=r"batchicl_config\.json in .* damaged"):
        load(saved[1])


def test_saved_wording_is_announced_once_and_can_be_dropped(base, tmp_path):
    base.fit(TEXTS[:2], [0, 1], instruction="Is it kind?", label_names={0: "no", 1: "yes"}).save_pretrained(tmp_path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        load(tmp_path).fit(TEXTS[2:4], [0, 1]).fit(TEXTS[4:6], [0, 1])
        load(tmp_path).fit(TEXTS[2:4], [0, 1], instruction="Mine.", label_names={})
        dropped = load(tmp_path, saved_wording=False).fit(TEXTS[2:4], [0, 1])
    (message,) = [str(warning.message) for warning in caught]
    assert all(part in message for part in ("'Is it kind?'", "0 as 'no', 1 as 'yes'", "saved_wording=False"))
    assert dropped.prompts("Hi") == base.fit(TEXTS[2:4], [0, 1]).prompts("Hi")


def test_a_custom_chat_template_comes_back_and_another_tokenizer_that_was_not_saved_is_noticed(base, tmp_path):
    template = "{% for m in messages %}<|turn|>{{ m.role }}: {{ m.content }}<|end|>{% endfor %}<|turn|>assistant:"
    model = wrap(base.lm, tokenizer=tiny_tokenizer(chat_template=template)).fit(TEXTS, LABELS)
    model.save_pretrained(tmp_path)
    assert load(tmp_path).prompts("Hi") == model.prompts("Hi")
    wrap(base.lm, tokenizer=tiny_tokenizer(bos=True)).save_pretrained(tmp_path)
    path = tmp_path / "batchicl_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 2, "files": []}))
    with pytest.warns(UserWarning, match="another tokenizer"):
        load(tmp_path)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_dtype_is_kept_unless_the_hardware_chose_it(model_folder, tmp_path, monkeypatch, dtype):
    monkeypatch.setattr("batchicl.wrappers.model.loading.best_dtype", lambda *_: dtype)
    chosen = load(model_folder)
    for name, model in {"chosen": chosen, "given": load(model_folder, dtype=dtype), "own": wrap(chosen.lm)}.items():
        model.save_pretrained(tmp_path / name)
    monkeypatch.setattr("batchicl.wrappers.model.loading.best_dtype", lambda *_: torch.float32)
    assert [load(tmp_path / name).lm.dtype for name in ("chosen", "given", "own")] == [torch.float32, dtype, dtype]


@pytest.mark.parametrize("aggregator", ["reader", "mean"])
def test_in_half_precision_changed_examples_save_and_load_bitwise(model_folder, tmp_path, aggregator):
    model = load(model_folder, aggregator, dtype="bfloat16").fit(TEXTS[:5], LABELS[:5])
    model.add_examples(TEXTS[5:], LABELS[5:]).save_pretrained(tmp_path)
    assert_array_equal(load(tmp_path).predict_proba(QUERIES), model.predict_proba(QUERIES))


def test_saves_to_one_folder_take_turns(model_folder, tmp_path):
    models = [load(model_folder).fit(TEXTS[:count], LABELS[:count]) for count in (5, 6, 7)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda model: model.save_pretrained(tmp_path), models * 4))
    assert len(load(tmp_path).examples_) in (5, 6, 7) and not list(tmp_path.glob(".*"))


@pytest.mark.filterwarnings("ignore:Fitting again")
@pytest.mark.parametrize(
    "path",
    sorted(FORMAT_1.parent.glob("format_[1235]/*/batchicl_examples.json")),
    ids=lambda path: "/".join(path.parts[-3:-1]),
)
def test_a_released_save_opens_with_all_of_its_examples_wording_and_weights(path):
    folder = path.parent
    encoder = folder.with_name("encoder") if folder.name == "pairs" else None
    model = load(folder, base_model=FORMAT_1 / "base", encoder=encoder)
    task, examples = model.predictor_.task, json.loads(path.read_text())
    wording = json.loads((folder / "batchicl_config.json").read_text())["task"]
    assert list(task.texts) == [tuple(text.values()) for text in examples["texts"]]
    assert json.loads(json.dumps(task.plain_labels())) == examples["labels"]
    assert list(task.off_topic) == [tuple(text.values()) for text in examples.get("off_topic", [])]
    assert (task.instruction, task.spec.template) == (wording["instruction"], wording["template"])
    assert dict(zip(task.classes, task.wordings, strict=True)).items() <= dict(wording["label_names"]).items()
    weights = folder / "batchicl_aggregator.safetensors"
    assert_close(dict(model.aggregator_.state_dict()), load_file(weights) if weights.exists() else {})
