"""`batchicl score`, and the commands that might be taken for it."""

import json
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import pandas as pd
import pytest
from tiny import coded, coded_sets, tagged

from batchicl import AutoBatchICL, Student, analysis
from batchicl.app.cli.main import main
from batchicl.wrappers.model import loading

TESTS = Path(__file__).parents[2]
EXAMPLES, EXAMPLE_LABELS = coded(9, start=900)
TEXTS, LABELS = coded(18)


@pytest.fixture(scope="module")
def saves(model_folder, tmp_path_factory):
    """The model `bad` has two classes swapped."""
    folder = tmp_path_factory.mktemp("saves")
    model = AutoBatchICL.from_pretrained(model_folder, progress=False, disk_cache=False)
    model.fit(EXAMPLES, EXAMPLE_LABELS).save_pretrained(folder / "good")
    model.fit(EXAMPLES, ["login", "billing", "shipping"] * 3).save_pretrained(folder / "bad")
    return folder


@pytest.fixture(autouse=True)
def files(saves, tmp_path, monkeypatch):
    shutil.copytree(saves, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    rows = pd.DataFrame({"text": [*TEXTS, EXAMPLES[0].upper(), "later"], "label": [*LABELS, "billing", None]})
    rows.assign(id=[f"T-{number}" for number in range(20)], prediction="login").to_csv("gold.csv", index=False)


def report():
    return json.loads(Path("r.json").read_text())


def test_a_worse_model_fails_with_its_report_written_and_one_lm_in_memory(monkeypatch, capsys):
    earlier, load = [], loading.load

    def load_alone(*arguments, **keywords):
        assert not any(lm() for lm in earlier)
        loaded = load(*arguments, **keywords)
        earlier.append(weakref.ref(loaded.lm))
        return loaded

    with monkeypatch.context() as patch:
        patch.setattr(loading, "load", load_alone)
        assert main(["score", "gold.csv", "--model=bad", "--against=good", "--report=r.json"]) == 1
    out, err = capsys.readouterr()
    assert "failed: bad is clearly worse than good." in err and "row 2 of gold.csv (id T-0)" in out
    assert report()["left_out"] == {"learned": 1, "blank": 1} and len(earlier) == 2
    for name, figures in report()["models"].items():
        assert figures["score"]["value"] == (AutoBatchICL.from_pretrained(name).predict(TEXTS) == LABELS).mean()


@pytest.mark.parametrize(
    ("flags", "status"),
    [("--model=good --against=bad --min-score=0.8", 0), ("--model=bad", 0), ("--model=bad --min-score=0.8", 1)],
)
def test_the_exit_status(flags, status):
    assert main(["score", "gold.csv", *flags.split()]) == status


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gold.csv", "--model FOLDER"),
        ("gold.csv --model=good --min-score=90", "a fraction"),
        ("gold.csv --model=good --against=", "--against is empty"),
        ("gold.csv --model=good --report=gold.csv", "would overwrite"),
        ("gold.csv --model=good --report=nowhere/r.html", "Cannot write"),
        ("gold.csv --model=good --label-column=id", "None of the labels"),
        ("gold.csv --model=damaged --against=good", "damaged"),
        ("gold.csv --model=lm --against=good", "holds no examples"),
        ("examples.csv --model=good", "No row is left"),
        ("answers.csv --model=good", "seems to hold a model's answers"),
    ],
)
def test_bad_input_is_refused_before_an_lm_loads(arguments, message, model_folder, monkeypatch, capsys):
    Path("lm").symlink_to(model_folder)
    shutil.copytree("bad", "damaged")
    Path("damaged/batchicl_aggregator.safetensors").write_bytes(b"cut")
    pd.DataFrame({"text": EXAMPLES, "label": EXAMPLE_LABELS}).to_csv("examples.csv", index=False)
    pd.DataFrame({"text": TEXTS, "prediction": LABELS, "confidence": range(18)}).to_csv("answers.csv", index=False)
    monkeypatch.setattr(loading, "load", lambda *_, **__: pytest.fail("loaded"))
    assert main(["score", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_labels_file_is_scored_on_its_random_rows_under_their_own_names():
    rows = {"row": range(50, 68), "text": TEXTS, "label": [None, *LABELS[1:]], "random": [True, False] * 9}
    pd.DataFrame(rows | {"file": "inbox.csv"}).to_json("labels.jsonl", orient="records", lines=True)
    assert main(["score", "labels.jsonl", "--model=good", "--report=r.json"]) == 0
    assert report()["left_out"] == {"picked": 9, "blank": 1} and report()["rows"][0]["place"] == "row 52 of inbox.csv"


def orders(count, start=0):
    texts, labels = coded(count, start)
    return texts, [{"team": label} for label in labels]


@pytest.mark.parametrize("make", [coded_sets, tagged, orders])
def test_the_command_and_python_agree_for_other_kinds_of_task(make, model_folder):
    schema = {"type": "object", "properties": {"team": {"enum": sorted(set(LABELS))}}, "required": ["team"]}
    model = AutoBatchICL.from_pretrained(model_folder, progress=False)
    model.fit(*make(8, 100), schema=schema if make is orders else None)
    model.save_pretrained("other")
    texts, labels = make(4)
    pd.DataFrame({"text": texts, "label": labels}).to_json("gold.jsonl", orient="records", lines=True)
    assert main(["score", "gold.jsonl", "--model=other", "--report=r.json", "--report=r.html"]) == 0
    assert 0 < report()["models"]["other"]["score"]["value"] == model.score(texts, labels)


def test_students_are_scored_without_torch():
    folder = TESTS / "format_5/student"
    student = Student.from_pretrained(folder)
    texts = coded(18, start=7_000)[0]
    labels = list(student.predict(texts))
    labels[0] = "no such class"
    pd.DataFrame({"text": texts, "label": labels}).to_csv("gold.csv", index=False)
    arguments = ["score", "gold.csv", f"--model={folder}", f"--against={folder}", "--min-score=1", "--report=r.json"]
    code = f"import sys, batchicl.app.cli.main as cli; print(cli.main({arguments}), 'torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.endswith("1 False\n")
    with pytest.warns(UserWarning, match="no such class"):
        assert report()["models"][str(folder)]["score"]["value"] == student.score(texts, labels) == 17 / 18
    with pytest.raises(ValueError, match="batchicl score"):
        analysis.evaluate("gold.csv", student)


def test_evaluate_and_quality_say_when_they_refit_a_saved_model(model_folder, capsys):
    evaluating = ["evaluate", "gold.csv", "--methods", "mean", "--shots", "1", "--draws", "1", "--rows", "3"]
    for arguments, refits in [
        ([*evaluating, "--model=good"], True),
        ([*evaluating, f"--model={model_folder}"], False),
        (["quality", "--model=good", "--examples=gold.csv"], True),
        (["quality", "--model=good"], False),
    ]:
        assert main(arguments) == 0
        err = capsys.readouterr().err
        assert ("refits" in err and "batchicl score" in err) == refits
