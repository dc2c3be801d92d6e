"""The measures, draws, baselines and cache of `evaluate`."""

import json
from collections import Counter

import datasets
import numpy as np
import pandas as pd
import pytest
import slow
from numpy.testing import assert_allclose
from sklearn.metrics import brier_score_loss, log_loss
from tiny import LABELS, QUERIES, TEXTS, coded, tiny_model, tiny_tokenizer, wrap

from batchicl import AutoBatchICL
from batchicl.aggregators import MeanAggregator
from batchicl.analysis import Report, TaskSource, evaluate, shots_needed
from batchicl.app.cli.main import main
from batchicl.data.tasks import TaskData
from batchicl.studies import cells
from batchicl.studies.baselines import Prompt
from batchicl.studies.cells import RunResult

SMALL = {"shots": 2, "draws": 2, "rows": 6}


def cell(predictions, truth, method="m", classes=("a", "b", "c"), draw=0):
    return RunResult("t", method, 1, draw, list(classes), truth, predictions, 1.0, 0.1)


def test_classification_measures():
    probabilities, truth = [[0.75, 0.15, 0.1], [0.72, 0.08, 0.2], [0.2, 0.55, 0.25], [0.0, 0.0, 1.0]], list("abbc")
    assert cells.measures(cell(probabilities, truth)) == pytest.approx(
        {
            "accuracy": 75,
            "macro_f1": 100 * (2 / 3 + 2 / 3 + 1) / 3,
            "log_loss": log_loss(truth, probabilities),
            "brier": brier_score_loss(truth, probabilities),
            "calibration_error": (abs(0.75 + 0.72 - 1) + 0.45 + 0) / 4,
        }
    )


def test_a_test_label_that_no_example_has_counts_as_wrong():
    measured = cells.measures(cell([[1.0, 0.0, 0.0]], ["d"]))
    assert (measured["accuracy"], measured["brier"]) == (0, 2)


def test_generation_measures():
    same = "the cat sat on the mat"
    assert cells.measures(cell([same + " "], [same], classes=())) == pytest.approx(
        dict.fromkeys(["exact_match", "bleu", "chrf"], 100)
    )
    measured = cells.measures(cell([same, "no"], [same, "yes it is"], classes=()))
    assert measured["exact_match"] == 50
    assert 0 < measured["bleu"] < 100


def test_spread_over_draws_and_the_paired_lead_over_the_prompt():
    right, wrong, truth = [1, 0, 0], [0, 1, 0], ["a"] * 4
    cells = [cell([right] * 4, truth), cell([right, right, wrong, wrong], truth, draw=1)]
    cells += [cell([right, wrong, wrong, wrong], truth, "prompt", draw=draw) for draw in (0, 1)]
    ours, prompt = Report(cells, reordered=[cell([wrong] * 4, truth, "prompt")]).rows
    assert (ours["accuracy"], ours["vs_prompt"]) == (75, 50)
    assert ours["accuracy_sd"] == pytest.approx(np.std([100, 50], ddof=1))
    assert ours["vs_prompt_se"] == pytest.approx(np.std([0, 100, 50, 50], ddof=1) / 2)
    assert (prompt["order_min"], prompt["order_max"]) == (0, 25)


def test_draws_are_balanced_repeatable_and_never_hold_a_test_text(task_folder):
    task = TaskData.load(task_folder("one"))
    assert set(Counter(task.draw(3, 0).labels).values()) == {3}
    assert task.draw(3, 0) == task.draw(3, 0) != task.draw(3, 1)
    assert not any(text in task.test.texts for text in task.draw(99, 0).texts)


def test_the_prompt_baseline_is_one_ordinary_prompt_and_depends_on_its_order(lm):
    model = wrap(lm, Prompt()).fit(TEXTS[:4], ["x", "z"] * 2, instruction="Sort.", list_labels=False)
    shots = [model._predictor.lm.prompter.shots[index] for index in model.state_]
    assert len(shots) == 4
    encode, opening = tiny_tokenizer().encode, "".join(f"Text: {text}\nLabel: {label}\n\n" for (text,), label in shots)
    expected = slow.label_scores(lm, encode(f"Sort.\n\n{opening}Text: Hi\nLabel: "), [encode("x"), encode("z")])
    assert_allclose(model.predict_proba(["Hi"])[0], expected.softmax(0), atol=1e-4)
    other = wrap(lm, Prompt(order=1)).fit(TEXTS[:4], ["x", "z"] * 2, instruction="Sort.", list_labels=False)
    assert not np.allclose(other.predict_proba(["Hi"])[0], expected.softmax(0), atol=1e-3)


def test_a_prompt_that_would_overflow_keeps_as_many_examples_as_fit():
    model = wrap(tiny_model("gpt2", n_positions=160), Prompt()).fit(TEXTS * 3, LABELS * 3)
    assert 1 < len(model.state_) < 21
    assert np.isfinite(model.predict_proba([*QUERIES, "long " * 20])).all()


def test_evaluate_reports_what_the_model_predicts_on_the_same_draws(task_folder):
    folders, model = [task_folder("one"), task_folder("two")], wrap(aggregator="auto")
    report = evaluate(folders, model, **SMALL)
    methods = ["reader", "zero_shot", "prompt", "prompt_calibrated", "parallel_logits"]
    assert [(row["task"], row["method"]) for row in report.rows] == [
        (t, m) for t in ("one", "two", "(mean)") for m in methods
    ]
    assert not hasattr(model, "classes_")

    task = TaskData.load(folders[1])
    cells = {cell.method: cell for cell in report.cells if (cell.task, cell.draw) == ("two", 1)}
    examples = task.draw(2, 1)
    for method, aggregator in (("reader", "auto"), ("prompt", Prompt())):
        fitted = wrap(aggregator=aggregator).fit(examples.texts, examples.labels, instruction="Do two.")
        assert_allclose(cells[method].predictions, fitted.predict_proba(task.test.texts[:6]), atol=1e-6)
    assert np.ptp(np.log(cells["prompt_calibrated"].predictions).mean(0)) < 1e-4


def test_an_interrupted_run_resumes_and_changes_are_noticed(task_folder, tmp_path, lm, inputs_of):
    folder, model = task_folder("one"), wrap(lm)
    assert model.route == "packed"  # its probe is not part of the work

    def run(layer=1, **changes):
        with inputs_of(lm) as calls:
            methods = {"mean": MeanAggregator(layer=layer, calibrate=False)}
            report = evaluate([folder], model, methods, **SMALL | changes, output=tmp_path / "out")
        return len(calls), [cell.predictions for cell in report.cells]

    passes, predictions = run()
    next((tmp_path / "out/cells").iterdir()).unlink()
    resumed_passes, resumed = run()
    assert 0 < resumed_passes < passes
    assert resumed == predictions
    assert run()[0] == 0
    assert run(layer=2)[0] > 0
    assert run(rows=5)[0] > 0
    lm.lm_head.weight.data *= 2
    assert run()[0] > 0


@pytest.mark.slow
def test_the_command_writes_a_table_json_and_a_plot(task_folder, model_folder, tmp_path, capsys):
    tasks = [str(task_folder("one")), str(task_folder("words", "generation"))]
    flags = ["--shots", "1", "2", "--draws", "2", "--rows", "3", "--max-new-tokens", "3", "--dtype", "float32"]
    assert main(["evaluate", *tasks, "--model", str(model_folder), "--output", str(tmp_path / "out"), *flags]) == 0
    assert "calibration_error" in capsys.readouterr().out
    rows = json.loads((tmp_path / "out/results.json").read_text())["rows"]
    assert {row["method"] for row in rows if "bleu" in row} == {"nearest", "zero_shot", "prompt"}
    assert all(row["fit_seconds"] > 0 < row["query_seconds"] for row in rows)
    assert (tmp_path / "out/results.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": ["median"]}, "Unknown method"),
        ({"draws": 0}, "at least 1"),
        ({"tasks": ["./missing"]}, "no file or folder"),
    ],
)
def test_bad_requests_are_refused_before_a_model_is_loaded(task_folder, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        evaluate(**{"tasks": [task_folder("one")], "model": tmp_path} | options)


def test_a_data_set_gives_its_class_names_and_withheld_labels_are_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    features = datasets.Features(
        {
            "sentence": datasets.Value("string"),
            "idx": datasets.Value("int32"),
            "label": datasets.ClassLabel(names=["no", "yes"]),
        }
    )
    for split, labels in (("train", [0, 0, 1, 1]), ("validation", [1]), ("test", [-1, -1])):
        rows = {
            "sentence": [f"{split} {n}" for n in range(len(labels))],
            "idx": list(range(len(labels))),
            "label": labels,
        }
        datasets.Dataset.from_dict(rows, features).to_parquet(tmp_path / "set" / f"{split}.parquet")
    task = TaskData.load(tmp_path / "set")
    assert sorted(task.train.labels) == ["no", "no", "yes", "yes"]
    assert (task.test.texts, task.test.labels) == ([{"text": "validation 0"}], ["yes"])
    with pytest.raises(ValueError, match=r"columns are \['sentence', 'idx', 'label'\]"):
        TaskData.load(TaskSource(str(tmp_path / "set"), label="topic"))
    assert TaskSource.parse("nyu-mll/glue:cola") == TaskSource("nyu-mll/glue", "cola")


@pytest.mark.slow
def test_a_saved_models_wording_is_used_and_a_change_is_noticed(labelled_file, model_folder, tmp_path):
    train, losses = TaskData.load(labelled_file).train, []
    model = AutoBatchICL.from_pretrained(model_folder, dtype="float32")
    for name in ("good", "broken"):
        wording = {"template": "Note: {note}\nKind: {label}", "label_names": {train.labels[0]: name}}
        model.fit([text["text"] for text in train.texts], train.labels, **wording).save_pretrained(tmp_path / "saved")
        report = evaluate([labelled_file], tmp_path / "saved", ["auto"], **SMALL, output=tmp_path / "out")
        losses.append(report.rows[0]["log_loss"])
    assert losses[0] != losses[1]
    assert shots_needed(labelled_file, tmp_path / "saved", shots=[1], rows=2)["curve"]["shots"] == [1]


def test_more_shots_than_there_are_rows_is_said(labelled_file):
    with pytest.warns(UserWarning, match="of the 500 examples asked for"):
        evaluate([labelled_file], wrap(), ["zero_shot"], shots=500, draws=1, rows=2)


def test_labels_are_matched_between_the_training_and_the_test_rows(tmp_path):
    (tmp_path / "task.json").write_text("{}")
    for split, labels in {"train": ["Pos", "Pos", "neg"], "test": ["pos", "other"]}.items():
        lines = (json.dumps({"text": f"{split} {at}", "label": label}) for at, label in enumerate(labels))
        (tmp_path / f"{split}.jsonl").write_text("\n".join(lines))
    with pytest.warns(UserWarning, match="'pos' as 'Pos'"):
        task = TaskData.load(tmp_path)
    with pytest.warns(UserWarning, match=r"test labels \['other'\]"):
        assert task.checked().test.labels == ["Pos", "other"]


def test_a_table_in_memory_gives_the_answers_of_its_file(tmp_path):
    table = pd.DataFrame(dict(zip(["text", "label"], coded(18), strict=True)))
    table.to_csv(tmp_path / "tickets.csv", index=False)
    dataset = datasets.Dataset.from_pandas(table)

    def answers(tasks):
        report = evaluate(tasks, wrap(), ["reader"], shots=2, draws=1)
        return [(cell.task, cell.truth, cell.predictions) for cell in report.cells]

    assert answers({"tickets": table}) == answers({"tickets": dataset}) == answers(tmp_path.glob("*.csv"))
    assert answers(table) == answers(dataset)
    assert len(answers([table, dataset])) == 2
