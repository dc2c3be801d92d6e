"""Training for a single task, from its rows."""

import json
import re
import shlex

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.torch import load_file
from tiny import CODES, coded, coded_sets, tiny_model, words, wrap
from training import train

from batchicl import AutoBatchICL, analysis
from batchicl.aggregators import NearestAggregator
from batchicl.aggregators.reader.adapter_blend import AdapterBlend
from batchicl.app.cli.main import main
from batchicl.data.rows import Rows
from batchicl.data.tasks import TaskData
from batchicl.protocol import Query
from batchicl.task.kinds import KINDS
from batchicl.train.one_task import with_held_out
from batchicl.train.outcome import has_improved
from batchicl.train.through_lm.row_batches import ShuffledBatches
from batchicl.wrappers.training import answer_losses, cue_scores

TEXTS, LABELS = coded(48)
QUERIES, TRUTH = coded(9, start=100)
ADAPTER = "model/adapter_model.safetensors"


def write(path, texts, labels):
    rows = [
        (text if isinstance(text, dict) else {"text": text}) | {"label": y}
        for text, y in zip(texts, labels, strict=True)
    ]
    path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


def held_out(texts, labels):
    """Return the task with the rows that training would hold out as its test rows."""
    task = TaskData("task", KINDS["classification"], None, None, train=Rows([], []), test=Rows([], []))
    return with_held_out(task, Rows([{"text": text} for text in texts], labels))


@pytest.fixture(scope="module")
def run(model_folder, tmp_path_factory):
    """Return a function that trains on some rows in a new folder, and returns the folder."""

    def go(texts=TEXTS, labels=LABELS, config="lora", **more):
        folder = tmp_path_factory.mktemp("run")
        settings = {"model.base_model": str(model_folder), "data.file": write(folder / "rows.jsonl", texts, labels)}
        settings |= {"model.dtype": "float32", "data.episodes": 3} if config == "lora" else {"data.cache": str(folder)}
        assert train(config, folder, **settings | {"keep": "last"} | more) == 0
        return folder

    return go


@pytest.fixture(scope="module")
def trained(run):
    return run(**{"data.episodes": 30, "model.lora_learning_rate": 1e-2, "data.instruction": "Sort it."})


def load(folder):
    return AutoBatchICL.from_pretrained(folder / "model", dtype="float32")


def test_what_the_adapter_learned_is_in_the_answer(trained):
    # With one misleading example a class, only the adapter can know.
    model = load(trained).fit([words(n, 3) for n in range(3)], list(CODES))
    assert np.mean(model.predict(QUERIES) == np.array(TRUTH, dtype=object)) > 0.8
    assert model.state_.context == "zero_shot" and model.prompts("Hi")["zero_shot"].startswith("Sort it.")


def test_the_result_keeps_the_invariants_and_takes_a_new_class(trained, tmp_path):
    model = load(trained).fit(TEXTS[:12], LABELS[:12])
    expected = model.predict_proba(QUERIES)
    assert_array_equal(model.fit(TEXTS[11::-1], LABELS[11::-1]).predict_proba(QUERIES), expected)
    assert_allclose(model.predict_proba(QUERIES[:1]), expected[:1], atol=1e-4)
    model.add_examples([f"{words(n, 1)} cheap pills" for n in range(4)], ["spam"] * 4)
    assert model.predict(["buy cheap pills", QUERIES[0]]).tolist() == ["spam", TRUTH[0]]
    model.save_pretrained(tmp_path / "model")
    assert_allclose(load(tmp_path).predict_proba(QUERIES), model.predict_proba(QUERIES), atol=1e-4)


def test_a_new_class_keeps_the_readers_probability():
    record = {"biases": [["a", 1.0], ["b", 0.0]], "reader": 0.3, "lm": 0.9, "threshold": None}
    reader, own = torch.randn(5, 3), torch.randn(5, 2, 3)
    joined = AdapterBlend.of(record, ["a", "new", "b"], torch.zeros(2))(reader, own).softmax(1)
    torch.testing.assert_close(joined[:, 1], reader.softmax(1)[:, 1])
    odds = 0.3 * (reader[:, 0] - reader[:, 2]) + 0.9 * (own[:, 1, 0] + 1 - own[:, 1, 2])
    torch.testing.assert_close((joined[:, 0] / joined[:, 2]).log(), odds)
    assert AdapterBlend.of(record, ["a", "x"], torch.zeros(2)) is None


@pytest.mark.parametrize("config", ["lora", "finetune"])
@pytest.mark.slow
def test_the_table_is_true_of_the_saved_model_and_the_next_command_runs(run, capsys, config, model_folder):
    texts, labels = [*TEXTS, *TEXTS[::3]], [*LABELS, *LABELS[::3]]
    texts = [f"{words(n, 2)} {text.split()[n % 2 + 1]}" for n, text in enumerate(texts)]
    folder = run(texts, labels, config, **{"data.episodes": 3})
    out, err = capsys.readouterr()
    assert "Tip" not in out + err and "Trainable params" not in out + err
    before, after = map(float, re.search(r"log loss +\| (\S+) +\| (\S+)", out).groups())
    task = held_out(texts, labels)
    model = load(folder).fit(task.train.texts, task.train.labels)
    own = model.predict_proba(task.test.texts)[model.classes_ == np.array(task.test.labels)[:, None]]
    assert abs(-np.log(own).mean() - after) < 0.02 and before != after
    assert f"{after:.3f}" in (folder / "model/README.md").read_text()
    assert (folder / "curves.png").read_bytes()[1:4] == b"PNG"
    assert not any(texts[0].encode() in path.read_bytes() for path in (folder / "model").iterdir())
    queries = [words(f"new {n}", 2) for n in range(9)]  # the examples themselves would match exactly, trained or not
    new = write(folder / "new.jsonl", queries, TRUTH)
    command = shlex.split(out.partition("Next: batchicl")[2].replace("YOUR_FILE", new))
    assert main([*command[:-1], str(folder / "out.csv"), "--probabilities", "--dtype", "float32"]) == 0
    found = pd.read_csv(folder / "out.csv").filter(like="probability_").to_numpy()
    assert_allclose(found, load(folder).fit(texts, labels).predict_proba(queries), atol=2e-4)
    untrained = AutoBatchICL.from_pretrained(model_folder, dtype="float32").fit(texts, labels)
    assert abs(found - untrained.predict_proba(queries)).max() > 2e-3


@pytest.mark.slow
def test_if_training_harms_the_start_is_saved(run, capsys, model_folder):
    folder = run(keep="best", **{"model.lora_learning_rate": 0.5})
    assert "the start won" in capsys.readouterr().out and not (folder / ADAPTER).exists()
    frozen = AutoBatchICL.from_pretrained(model_folder, dtype="float32")
    assert_array_equal(*(model.fit(TEXTS, LABELS).predict_proba(QUERIES) for model in (load(folder), frozen)))


@pytest.mark.slow
def test_training_continues_from_a_result_and_holds_out_only_new_rows(trained, run, tmp_path, capsys):
    start = {"model.start_from": str(trained / "model"), "model.lora_learning_rate": 1e-6}
    folder = run(*coded(72), **start)
    old, new = load_file(trained / ADAPTER), load_file(folder / ADAPTER)
    assert 0 < max((new[name] - old[name]).abs().max() for name in old) < 1e-4
    assert load(folder).fit(TEXTS, LABELS).prompts("Hi")["zero_shot"].startswith("Sort it.")
    assert train("lora", tmp_path, **start, **{"data.file": str(trained / "rows.jsonl")}) == 2
    assert "has not been trained on" in capsys.readouterr().err
    from_adapter = {"model.start_from": str(folder / "model"), "data.file": str(folder / "rows.jsonl")}
    assert train("finetune", tmp_path, **from_adapter) == 2
    assert "has an adapter" in capsys.readouterr().err


@pytest.mark.slow
def test_a_saved_start_keeps_its_label_names_and_the_input_is_never_overwritten(model_folder, tmp_path):
    numbers, names = [n % 3 for n in range(48)], dict(enumerate(CODES))
    start = AutoBatchICL.from_pretrained(model_folder).fit(TEXTS[:3], numbers[:3], label_names=names)
    start.save_pretrained(tmp_path / "start")
    rows = write(tmp_path / "model_examples.jsonl", [{"text": text, "id": text} for text in TEXTS], numbers)
    settings = {"model.start_from": str(tmp_path / "start"), "model.base_model": str(model_folder), "data.file": rows}
    assert train("lora", tmp_path, **settings, **{"data.episodes": 1}, keep="last") == 0
    assert load(tmp_path).fit(TEXTS, numbers).predictor_.task.wordings == tuple(CODES)
    assert "id" in pd.read_json(rows, lines=True)


@pytest.mark.parametrize("recipes", [[], [{"shots": 2, "rows": 12}]])
@pytest.mark.slow
def test_fine_tuning_keeps_the_wording_of_a_saved_start(run, model_folder, tmp_path, recipes):
    numbers, names = [n % 3 for n in range(48)], dict(enumerate(CODES))
    start = AutoBatchICL.from_pretrained(model_folder)
    start.fit(TEXTS[:3], numbers[:3], instruction="Sort it.", label_names=names).save_pretrained(tmp_path)
    settings = {"data.recipes": recipes, "data.episodes": 2, "data.validation_episodes": 2}
    model = load(run(TEXTS, numbers, "finetune", **settings, **{"model.start_from": str(tmp_path)})).fit(TEXTS, numbers)
    assert model.prompts("Hi")["zero_shot"].startswith("Sort it.")
    assert model.predictor_.task.wordings == tuple(CODES)


@pytest.mark.slow
def test_pairs_several_labels_and_generation(run):
    pairs = [{"a": text, "b": words(text, 1)} for text in TEXTS]
    trained = run(pairs, **{"data.text_columns": ["a", "b"], "data.episodes": 60, "model.lora_learning_rate": 1e-2})
    # The examples say nothing of their classes, so only the adapter can know.
    examples = [{"a": words(n, 3), "b": words(n + 3, 1)} for n in range(3)], list(CODES)
    models = load(trained), load(trained).without_training()
    adapted, bare = (np.mean(model.fit(*examples).predict(pairs[:18]) == np.array(LABELS[:18])) for model in models)
    assert adapted > bare + 0.2

    texts, labels = coded_sets(48)
    model = load(run(texts, labels)).fit(texts[8:], labels[8:])
    assert model.state_.head.blend.record.threshold == model.aggregator_.threshold(model.state_)
    assert sum(own == wanted for own, wanted in zip(model.predict(texts[:8]), labels, strict=False)) >= 6

    quick = {"data.kind": "generation", "data.episodes": 60, "model.lora_learning_rate": 2e-2}
    model = load(run(TEXTS, ["praise"] * 48, **quick)).fit(TEXTS[:2], ["a", "b"])
    assert model.generate(QUERIES[:2]) == ["praise"] * 2


@pytest.mark.slow
def test_gradient_checkpointing_changes_no_weight(run):
    plain, saving = (load_file(run(**{"model.gradient_checkpointing": on}) / ADAPTER) for on in (False, True))
    assert any(weight.any() for name, weight in plain.items() if "lora_B" in name)
    torch.testing.assert_close(saving, plain, atol=1e-4, rtol=0)


def test_evaluate_compares_with_the_frozen_model_on_rows_that_were_not_trained_on(trained, model_folder, tmp_path):
    (tmp_path / "task.json").write_text('{"instruction": "Sort it."}')
    write(tmp_path / "train.jsonl", TEXTS[:12], LABELS[:12])
    write(tmp_path / "test.jsonl", [TEXTS[20].upper(), *QUERIES], [LABELS[20], *TRUTH])
    model = load(trained)
    with pytest.warns(UserWarning, match="Leaving out 1 test rows"):
        ours, frozen = analysis.evaluate([tmp_path], model, ["auto", "frozen"], shots="all").cells
    base = AutoBatchICL.from_pretrained(model_folder, dtype="float32").fit(
        TEXTS[:12], LABELS[:12], instruction="Sort it."
    )
    assert_allclose(frozen.predictions, base.predict_proba(QUERIES), atol=1e-4)
    assert_allclose(ours.predictions, model.fit(TEXTS[:12], LABELS[:12]).predict_proba(QUERIES), atol=1e-4)
    with pytest.warns(UserWarning, match="trained on every test row"):
        assert "rows (trained on)" in analysis.evaluate([trained / "rows.jsonl"], model, ["auto"], draws=1).table()
    model.save_pretrained(tmp_path / "shared", include_examples=False)
    assert not list((tmp_path / "shared").glob("*rows*")) and list((trained / "model").glob("*rows*"))


def test_rows_are_held_out_by_content_and_copies_stay_together():
    texts, labels = [*TEXTS, *TEXTS[:24], "alone"], [*LABELS, *LABELS[:24], "rare"]
    split = held_out(texts, labels)
    assert split == held_out(texts[::-1], labels[::-1])
    assert len(split.test) == 12 and "rare" in split.train.labels
    assert not any(text in split.train.texts for text in split.test.texts)


def test_an_epoch_has_each_row_once_in_steps_of_about_equal_size():
    tokens = (*range(5, 45), 900)
    for epoch in range(3):
        steps = [ShuffledBatches(tokens, 41, 8, 0)[8 * epoch + step].rows for step in range(8)]
        assert all(steps) and sorted(row for step in steps for row in step) == list(range(41))
        assert max(sum(tokens[row] for row in step if row < 40) for step in steps) < 300


@pytest.mark.parametrize("name", ["llama", "gemma2", "bloom"])
@torch.no_grad()
def test_the_training_passes_give_what_prediction_gives(name):
    model = wrap(tiny_model(name), "reader").fit(TEXTS[:3], LABELS[:3])
    lm, queries = model.predictor_.lm, [Query((text,)) for text in QUERIES[:3]]
    expected = lm.run(queries, context="zero_shot", score="at_cue").scores
    torch.testing.assert_close(cue_scores(lm, queries), expected, atol=1e-4, rtol=0)

    fit = model.with_aggregator(NearestAggregator(shots=2)).fit(TEXTS[:3], LABELS[:3], kind="generation").predictor_
    answers, slow = fit.lm.prompter.answers.ended(["a b", "login", "c"]), 0
    for query, answer in zip(queries, answers, strict=True):
        for at, token in enumerate(answer):
            query.generated = answer[:at]
            slow -= fit.logits([query])[0, token]
    torch.testing.assert_close(answer_losses(fit.lm, queries, answers).sum(), slow, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_a_run_replaces_only_its_own_model(model_folder, tmp_path, capsys):
    def run(texts, labels):
        settings = {"model.base_model": str(model_folder), "data.cache": str(tmp_path / "cache"), "data.episodes": 2}
        return train("finetune", tmp_path, **settings, **{"data.file": write(tmp_path / "rows.jsonl", texts, labels)})

    def files():
        return {
            path: path.read_bytes() for path in [*(tmp_path / "model").iterdir(), tmp_path / "model_examples.jsonl"]
        }

    assert run(TEXTS, LABELS) == run(TEXTS, LABELS) == 0
    before = files()
    assert run(*coded(30, start=200)) == 2 and files() == before
    assert "holds the model of another run" in capsys.readouterr().err
    load(tmp_path).fit(TEXTS, LABELS).save_pretrained(tmp_path / "model")
    before = files()
    assert run(TEXTS, LABELS) == 2 and files() == before
    assert "holds a fitted model" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("loss_gains", "accuracy_gains", "is_kept"),
    [
        ([0.3, 0.2, 0.4, -0.1], [0, 0, 100, 0], True),
        ([0.3, 0.2, 0.4, 0.3], [0, 0, 0, 0], True),
        ([0.3, 0.2, 0.4, 0.3], [0, 0, -100, 0], False),
        ([0.3, -0.2, 0.4, -0.4], [0, 0, 0, 0], False),
    ],
)
def test_new_weights_must_do_better_than_chance_and_no_worse_by_either_measure(loss_gains, accuracy_gains, is_kept):
    before = {"log loss": np.ones(4), "accuracy": np.zeros(4)}
    assert has_improved(before, {"log loss": 1 - np.array(loss_gains), "accuracy": np.array(accuracy_gains)}) == is_kept


@pytest.mark.parametrize("config", ["lora", "finetune"])
def test_the_start_keeps_its_encoder_in_the_figures_and_in_the_result(
    run, config, model_folder, encoder_folder, tmp_path, capsys
):
    AutoBatchICL.from_pretrained(model_folder, "reader", encoder=encoder_folder).save_pretrained(tmp_path)
    texts, labels = [words(n, 2) for n in range(24)], LABELS[:24]
    folder = run(texts, labels, config, **{"model.start_from": str(tmp_path), "data.episodes": 2})
    before = float(re.search(r"log loss +\| (\S+)", capsys.readouterr().out)[1])
    assert json.loads((folder / "model/batchicl_config.json").read_text())["encoder"]["name"] == str(encoder_folder)
    task = held_out(texts, labels)
    dtype = "float32" if config == "lora" else None
    start = AutoBatchICL.from_pretrained(tmp_path, dtype=dtype).fit(task.train.texts, task.train.labels)
    right = start.predict_proba(task.test.texts)[start.classes_ == np.array(task.test.labels)[:, None]]
    assert -np.log(right).mean() == pytest.approx(before, abs=2e-3)
