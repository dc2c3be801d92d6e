import csv
import json
import subprocess
import sys

import pytest
from tiny import wrap

from batchicl.cli import main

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


def test_output_is_the_input_with_the_librarys_predictions(predict):
    rows = predict()
    texts = ["None", "", 'Two\nlines, "quoted"']
    model = wrap(aggregator="auto").fit(["Lovely", "Late, again", "NA", "Broken"], ["praise", "refund"] * 2)
    assert [(row["id"], row["text"]) for row in rows] == list(zip(["007", "008", "009"], texts, strict=True))
    assert [row["prediction"] for row in rows] == list(model.predict(texts))
    assert [float(row["confidence"]) for row in rows] == pytest.approx(model.predict_proba(texts).max(1), abs=1e-4)


@pytest.mark.parametrize(
    "examples",
    [
        "\ufeffText ; LABEL\r\n\r\nLovely;praise \r\nLate, again;refund\r\n;\r\nNA;praise\r\nBroken;refund",
        "label\ttext\npraise\tLovely\nrefund\tLate, again\npraise\tNA\nrefund\tBroken\n",
        "Labelled tickets\n\n" + EXAMPLES,
        EXAMPLES.replace("\n", ",,\n"),
    ],
)
def test_ordinary_variants_of_a_file_give_the_same_result(predict, examples):
    assert predict(examples=examples) == predict() is not None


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
        ({"examples": "body,label\na,x\nb,y\n"}, "['body', 'label']"),
        ({"examples": "text,label\na,x\nb,\n"}, "labels[1] is missing"),
        ({"examples": "text,label\na,x\nb, c,y\n"}, "Row 3"),
        ({"examples": "text,label\na,yes\nb,Yes\nc,no\n"}, "differ only in case"),
        ({"examples": "text,label\ncafé,x\nb,y\n".encode("cp1252")}, "UTF-8"),
        ({"rows": 'id,text\n1,"open\n2,b\n'}, "Cannot read"),
        ({"rows": ""}, "empty"),
        ({"output": "input.csv"}, "overwrite"),
        ({"output": "missing/out.csv"}, "writable folder"),
    ],
)
def test_bad_files_are_refused_before_a_model_is_loaded(predict, capsys, tmp_path, files, message):
    assert predict(**files, model=tmp_path) is None  # which holds no model
    assert message in capsys.readouterr().err


def test_help_does_not_wait_for_torch():
    result = subprocess.run([sys.executable, "-X", "importtime", "-m", "batchicl", "--help"], capture_output=True)
    assert b"predict" in result.stdout
    assert not any(name in result.stderr for name in (b"torch", b"lightning", b"datasets", b"matplotlib"))


def test_predicting_loads_no_training_or_plotting_library():
    code = "import sys; from batchicl import AutoBatchICL; print(*sys.modules)"
    loaded = set(subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split())
    assert "torch" in loaded
    assert not loaded & {"lightning", "datasets", "matplotlib"}
