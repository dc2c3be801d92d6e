"""Several labels, scope, priors, descriptions, guarantees and reasons, from file to file."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from tiny import CODES, coded, coded_sets, words

from batchicl import AutoBatchICL, analysis
from batchicl.app.cli.main import main
from batchicl.data.columns import example_columns
from batchicl.data.descriptions import read_descriptions
from batchicl.data.labelled import labelled_rows
from batchicl.data.reading import read_table

TEXTS, LABELS = coded(12)
QUERIES, TRUTH = coded(42, start=100)
NOISE = [words(f"noise {n}", 3) for n in range(10)]


@pytest.fixture
def predict(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"text": TEXTS, "label": LABELS}).to_csv("examples.csv", index=False)
    pd.DataFrame({"text": QUERIES[:3] + NOISE[:3]}).to_csv("in.csv", index=False)
    real = {"Text": QUERIES + NOISE, "Label": [label.upper() for label in TRUTH] + [None] * 10}
    pd.DataFrame(real).to_csv("real.csv", index=False)

    def run(*flags, model=model_folder, output="out.jsonl"):
        to = [] if any(flag.startswith("--output") for flag in flags) else [f"--output={output}"]
        status = main(["predict", f"--model={model}", "--dtype=float32", "--input=in.csv", *to, *flags])
        return pd.read_json(output, lines=True) if status == 0 and output.endswith("jsonl") else status

    return run


def labels_in(path, text, named=None, separator=None):
    path.write_text(text)
    table = read_table(path, ["text"])
    return labelled_rows(table, *example_columns(table, [], None, named)[1:], separator=separator).labels


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("a.jsonl", '{"text":"One","label":["a","b c"]}\n{"text":"Two","label":null}\n{"text":"Six","label":"a"}', {}),
        ("a.csv", 'text,labels\nOne,"[""a"", ""b c""]"\nTwo,[]\nSix,"[""a""]"', {}),
        ("a.csv", "text,labels\nOne,\"['a', 'b c']\"\nTwo,\nSix,['a']", {}),
        ("a.csv", "text,labels\nOne,['a' 'b c']\nTwo,[]\nSix,['a']", {}),
        ("a.csv", "text,label\nOne, b c | a|\nTwo,\nSix,a", {"separator": "|"}),
        ("a.csv", "id;text;a;b c\n1;One;1;1\n2;Two;0;0\n3;Six;1;0", {}),
        ("a.csv", "text,a,b c\nOne,x,X\nTwo,,\nSix,x,", {}),
        ("a.csv", "text,a,vip,b c\nOne,TRUE,1,yes\nTwo,false,1,no\nSix,1.0,0,", {"named": ["a", "B c"]}),
    ],
)
def test_every_way_to_write_several_labels_is_read_alike(tmp_path, name, text, options):
    assert labels_in(tmp_path / name, text, **options) == [{"a", "b c"}, set(), {"a"}]


def test_what_only_looks_like_a_list_stays_a_class_and_a_broken_one_is_named(tmp_path):
    assert labels_in(tmp_path / "a.csv", 'text,label\nOne,"[0, 5]"\nTwo,[spam]') == ["[0, 5]", "[spam]"]
    assert labels_in(tmp_path / "a.csv", "text,label\nOne,[3 5]\nTwo,[7]") == [{3, 5}, {7}]
    with pytest.raises(ValueError, match=r"Row 3 .* Write a list"):
        labels_in(tmp_path / "a.csv", "text,label\nOne,['a']\nTwo,['b'")
    with pytest.raises(ValueError, match=r"Row 3 .* '2' for the label 'b'"):
        labels_in(tmp_path / "a.csv", "text,a,b\nOne,1,0\nTwo,0,2", named=["a", "b"])


@pytest.mark.slow
def test_several_labels_come_out_as_lists(predict, model_folder):
    texts, labels = coded_sets(16)
    pd.DataFrame({"text": texts, "label": map(";".join, labels)}).to_csv("examples.csv", index=False)
    flags = "--examples=examples.csv", "--label-separator=;", "--probabilities", "--explain"
    found, model = predict(*flags), AutoBatchICL.from_pretrained(model_folder, dtype="float32").fit(texts, labels)
    expected = model.predict(found.text)
    assert found.prediction.tolist() == expected
    assert_allclose(found.filter(like="probability_"), model.predict_proba(found.text), atol=1e-3)
    assert found.nearest_label.tolist() == [labels[texts.index(text)] for text in found.nearest_example]
    assert predict(*flags, output="out.csv") == predict(*flags, output="out.parquet") == 0
    assert list(map(json.loads, pd.read_csv("out.csv").prediction)) == expected
    assert list(map(list, pd.read_parquet("out.parquet").prediction)) == expected


def test_the_flags_give_what_python_gives(predict, model_folder, capsys):
    pd.DataFrame({"text": NOISE[5:]}).to_csv("off.csv", index=False)
    pd.DataFrame({"Label": ["Login", "spam"], "Description": ["No way in.", "Pills"]}).to_csv("d.csv", index=False)
    found = predict(
        *["--examples=examples.csv", "--off-topic=off.csv", "--descriptions=d.csv", "--explain", "--uncertainty"],
        *["--calibration=real.csv", "--precision=0.85", "--prior", "Billing=2", "login=1", "shipping=1", "spam=0.5"],
    )
    model = AutoBatchICL.from_pretrained(model_folder, dtype="float32").fit(
        TEXTS,
        LABELS,
        off_topic=NOISE[5:],
        descriptions={"login": "No way in.", "spam": "Pills"},
        prior={"billing": 2, "login": 1, "shipping": 1, "spam": 0.5},
    )
    share = model.calibrate(QUERIES + NOISE, TRUTH + [None] * 10, 0.85)
    expected = model.predict(found.text, abstain=True).tolist()
    assert f"Answering about {share:.0%}" in capsys.readouterr().err
    assert [None if pd.isna(label) else label for label in found.prediction] == expected
    assert None in expected and expected[0] == "billing"
    assert_allclose(found.in_scope, model.in_scope(found.text), atol=1e-3)
    assert found.nearest_example.tolist() == [why.examples[0].text for why in analysis.explain(model, found.text)]

    model.save_pretrained("saved")
    assert predict(model="saved").prediction.equals(found.prediction)
    assert predict("--prior=balanced", model="saved").prediction.isna().any()
    assert predict("--no-promise", model="saved").prediction.notna().all()


def test_descriptions_need_no_examples(predict, tmp_path):
    (tmp_path / "d.json").write_text(json.dumps(CODES, indent=1))
    assert read_descriptions("d.json", None) == CODES
    assert predict("--descriptions=d.json").prediction[:3].tolist() == TRUTH[:3]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--precision=0.9"], "needs labelled rows"),
        (["--calibration=real.csv", "--precision=0.99"], "at least 230 calibration rows"),
        (["--prior=unlabelled"], "--unlabelled FILE"),
        (["--prior", "billing=half"], "Write --prior"),
        (["--descriptions=in.csv"], "needs the columns"),
        (["--aggregator=mean", "--explain"], "does not support --explain"),
        (["--aggregator=mean", "--label-separator=i"], "not multi_label"),
        (["--uncertainty", "--label-separator=i"], "needs one label"),
        (["--calibration=real.csv", "--output=real.csv"], "would overwrite"),
    ],
)
def test_bad_flags_are_refused_before_the_model_loads(predict, monkeypatch, capsys, flags, message):
    monkeypatch.setattr("batchicl.wrappers.model.loading.load", None)
    assert predict("--examples=examples.csv", *flags) == 2
    assert message in capsys.readouterr().err


def write_task(folder, train, test, **about):
    folder.mkdir()
    (folder / "task.json").write_text(json.dumps(about))
    for name, (texts, labels) in {"train": train, "test": test}.items():
        pd.DataFrame({"text": texts, "label": labels}).to_json(folder / f"{name}.jsonl", orient="records", lines=True)
    return str(folder)


@pytest.mark.slow
def test_evaluate_measures_each_of_them(model_folder, tmp_path):
    model = AutoBatchICL.from_pretrained(model_folder)
    several = write_task(tmp_path / "several", coded_sets(24), coded_sets(8, 100), kind="multi_label")
    test = QUERIES[:12] + NOISE, TRUTH[:12] + [None] * 10
    scoped = write_task(tmp_path / "scoped", coded(24), test, label_descriptions=CODES)

    (row,) = analysis.evaluate(several, model, shots=16, draws=1, output=tmp_path / "a").rows
    assert row["method"] == "reader" and row["micro_f1"] > 80 and "accuracy" not in row
    settings = {"methods": ["auto", "prompt"], "shots": 3, "draws": 1, "orders": 2, "rows": 18, "precision": 0.9}
    ours, prompt = analysis.evaluate(scoped, model, **settings, off_topic=3, output=tmp_path / "b").rows
    assert ours["accuracy"] > 90 and ours["scope_auroc"] > 90 and ours["promise_kept"] >= 85
    assert ours["vs_prompt"] == pytest.approx(ours["accuracy"] - prompt["accuracy"])
    assert 30 < ours["answered"] < 80
    assert analysis.evaluate(scoped, model, **settings, off_topic=3, output=tmp_path / "b").rows == [ours, prompt]

    flags = ["--shots=0", "--draws=1", "--descriptions", "--prior=examples", f"--output={tmp_path / 'c'}"]
    assert main(["evaluate", scoped, f"--model={model_folder}", *flags]) == 0
    rows = json.loads((tmp_path / "c/results.json").read_text())["rows"]
    assert [row["method"] for row in rows] == ["reader", "zero_shot"]
    assert rows[0]["accuracy"] > 90 and np.isfinite(rows[1]["accuracy"])
