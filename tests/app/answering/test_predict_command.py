import csv
import json
import subprocess
import sys

import pytest
from tiny import wrap

from batchicl import AutoBatchICL
from batchicl.app.cli.main import main

EXAMPLES = 'text,label\nLovely,praise\n"Late, again",refund\nNA,praise\nBroken,refund\n'
INPUT = 'id,text\n007,None\n008,\n009,"Two\nlines, ""quoted"""\n'


@pytest.fixture
def predict(tmp_path, model_folder):
    def run(*flags, examples=EXAMPLES, rows=INPUT, output="out.csv", model=model_folder):
        for name, content in (("examples.csv", examples), ("input.csv", rows)):
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        files = {"--examples": "examples.csv", "--input": "input.csv", "--output": output}
        arguments = [part for flag, name in files.items() for part in (flag, str(tmp_path / name))]
        if main(["predict", "--model", str(model), "--dtype", "float32", *arguments, *flags]):
            return None
        with (tmp_path / output).open(newline="") as file:
            return list(csv.DictReader(file)) if output.endswith(".csv") else [json.loads(line) for line in file]

    return run


def test_output_is_the_input_with_the_librarys_predictions(predict, capsys):
    rows = predict()
    texts = ["None", 'Two\nlines, "quoted"']
    assert rows.pop(1) == {"id": "008", "text": "", "prediction": "", "confidence": ""}
    assert "1 of them had no text, and got no prediction (row 3)" in capsys.readouterr().err
    model = wrap(aggregator="auto").fit(["Lovely", "Late, again", "NA", "Broken"], ["praise", "refund"] * 2)
    assert [(row["id"], row["text"]) for row in rows] == list(zip(["007", "009"], texts, strict=True))
    assert [row["prediction"] for row in rows] == list(model.predict(texts))
    assert [float(row["confidence"]) for row in rows] == pytest.approx(model.predict_proba(texts).max(1), abs=1e-4)


def test_options_add_columns_and_abstain(predict, capsys):
    plain = predict(output="out.jsonl")
    least = max(row["confidence"] or 0 for row in plain)
    rows = predict("--top-k", "5", "--probabilities", "--min-confidence", str(least), output="out.jsonl")
    assert "1 of them was not sure enough" in capsys.readouterr().err
    for row, before in zip(rows[::2], plain[::2], strict=True):
        assert row["prediction"] == (before["prediction"] if before["confidence"] == least else None)
        assert (row["top_1"], row["top_1_probability"]) == (before["prediction"], before["confidence"])
        assert row["top_2_probability"] == row[f"probability_{row['top_2']}"] == pytest.approx(1 - row["confidence"])
        assert "top_3" not in row


def test_without_an_output_only_the_data_goes_to_standard_output(predict, model_folder, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path / "assets")
    predict()
    files = ["--examples", str(tmp_path / "examples.csv"), "--input", str(tmp_path / "input.csv")]
    assert main(["predict", "--model", str(model_folder), "--dtype", "float32", *files]) == 0
    assert capsys.readouterr().out == (tmp_path / "out.csv").read_bytes().decode()


def test_a_saved_model_supplies_its_examples_or_its_wording(predict, model_folder, tmp_path):
    model = AutoBatchICL.from_pretrained(model_folder, "mean", dtype="float32")
    model.fit(["Lovely", "Broken"], [1, 0], template="Note: {note}\nKind: {label}", label_names={0: "bad", 1: "good"})
    model.save_pretrained(tmp_path / "saved")
    (row,) = predict(
        examples="text,label\nLovely,1\nBroken,0\n", rows="text\nLate\n", model=tmp_path / "saved", output="a.jsonl"
    )
    assert row["prediction"] == model.predict(["Late"])[0]
    assert row["confidence"] == pytest.approx(model.predict_proba(["Late"]).max(), abs=1e-4)
    files = ["--input", str(tmp_path / "input.csv"), "--output", str(tmp_path / "b.jsonl")]
    assert main(["predict", "--model", str(tmp_path / "saved"), *files]) == 0
    assert json.loads((tmp_path / "b.jsonl").read_text()) == row


@pytest.mark.parametrize(("labels", "cells"), [([True, False], ["TRUE", "FALSE"]), ([1, 0, 2], "102")])
def test_a_saved_wording_survives_a_csv_files_labels(labels, cells, predict, model_folder, tmp_path):
    texts, wording = ["Lovely", "Broken", "Why"][: len(labels)], {"label_names": {labels[0]: "good", labels[1]: "bad"}}
    model = AutoBatchICL.from_pretrained(model_folder, dtype="float32")
    model.fit(texts, labels, instruction="Judge it.", **wording).save_pretrained(tmp_path / "saved")
    examples = "text,label\n" + "".join(f"{text},{cell}\n" for text, cell in zip(texts, cells, strict=True))
    (row,) = predict(examples=examples, rows="text\nLate\n", model=tmp_path / "saved", output="a.jsonl")
    expected = model.predict_proba(["Late"]).max() * model.in_scope(["Late"])[0]
    assert row["confidence"] == pytest.approx(expected, abs=1e-4)


def test_a_users_file_in_the_partial_folder_is_kept(predict, tmp_path):
    (tmp_path / "out.csv.partial").mkdir()
    (tmp_path / "out.csv.partial/mine.txt").touch()
    assert predict()
    assert [path.name for path in (tmp_path / "out.csv.partial").iterdir()] == ["mine.txt"]


def test_a_file_of_an_input_data_set_is_not_overwritten(predict, tmp_path, capsys):
    assert predict("--input", str(tmp_path), output="input.csv") is None
    assert "would overwrite" in capsys.readouterr().err


def test_a_single_column_may_hold_commas(predict):
    assert [row["text"] for row in predict(rows="text\nLate, again\nFine; thanks\n")] == ["Late, again", "Fine; thanks"]


def test_columns_are_named_by_flags_or_by_the_template(predict):
    files = {"examples": "a,b,team\n1,2,x\n3,4,y\n", "rows": "b,a\n5,6\n"}
    by_flags = predict("--text-column", "a", "--text-column", "b", "--label-column", "team", **files)
    assert by_flags == predict("--template", r"A: {a}\nB: {b}\nLabel: {label}", "--label-column", "team", **files)
    assert by_flags[0]["prediction"] in "xy"


def test_no_column_is_overwritten_and_no_formula_runs(predict):
    rows = "text,prediction\n=1+1,-5\n"
    assert list(predict(rows=rows)[0].items())[:2] == [("text", "'=1+1"), ("prediction", "-5")]
    (row,) = predict(rows=rows, output="out.jsonl")
    assert (row["text"], list(row)[2:]) == ("=1+1", ["prediction_2", "confidence"])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"examples": "ask,reply,label\nHi,Yes,x\nBye,No,y\n"}, "['ask', 'reply', 'label']"),
        ({"examples": "text,label\na,x\nb, c,y\n"}, "Row 3 of"),
        ({"examples": "Lovely,praise\nBroken,refund\nFine,praise\n"}, "header row"),
        ({"examples": "text,label\n" + "a,x\nb,y\n" * 2501}, "5,002 examples"),
        ({"examples": "text,label\n" + "".join(f"a,{n % 201}\n" for n in range(402))}, "201 classes"),
        ({"rows": "It came late\nIt broke\n"}, "header row"),
        ({"rows": 'id,text\n1,"open\n2,b\n'}, "Cannot read"),
        ({"rows": ""}, "empty"),
        ({"output": "input.csv"}, "overwrite"),
        ({"output": "missing/out.csv"}, "writable folder"),
    ],
)
def test_bad_files_are_refused_before_a_model_is_loaded(predict, capsys, tmp_path, files, message):
    assert predict(**files, model=tmp_path) is None  # which holds no model
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_help_does_not_wait_for_torch():
    result = subprocess.run([sys.executable, "-X", "importtime", "-m", "batchicl", "--help"], capture_output=True)
    assert b"predict" in result.stdout
    assert not any(name in result.stderr for name in (b"torch", b"lightning", b"datasets", b"matplotlib"))


@pytest.mark.slow
def test_predicting_loads_no_training_or_plotting_library():
    code = "import sys; from batchicl import AutoBatchICL; print(*sys.modules)"
    loaded = set(subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split())
    assert "torch" in loaded
    assert not loaded & {"lightning", "datasets", "matplotlib"}


def test_a_replaced_output_keeps_its_mode(predict, tmp_path):
    (tmp_path / "out.csv").touch(0o600)
    assert predict()
    assert (tmp_path / "out.csv").stat().st_mode & 0o777 == 0o600


def test_contradictions_are_named_by_their_lines(predict, capsys):
    assert predict(examples=EXAMPLES + "\nLovely,refund\n")
    assert "examples.csv, row 2 and 7)" in capsys.readouterr().err


@pytest.mark.slow
def test_saved_wording_is_announced_and_can_be_dropped(predict, model_folder, tmp_path, capsys):
    model = AutoBatchICL.from_pretrained(model_folder).fit(["a", "b"], ["praise", "refund"], instruction="Judge it.")
    model.save_pretrained(tmp_path / "saved")
    plain = predict()
    assert predict(model=tmp_path / "saved") != plain
    assert capsys.readouterr().err.count("saved with this model: instruction 'Judge it.'") == 1
    assert predict("--no-saved-wording", model=tmp_path / "saved") == plain


def test_a_bug_keeps_its_traceback(predict, monkeypatch):
    monkeypatch.setattr("batchicl.task.task.Task.content_order", lambda: None)
    with pytest.raises(TypeError):
        predict()
