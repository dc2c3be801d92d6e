"""Which commands learn from a file's unlabelled texts. None goes by the file's length."""

import json

import pandas as pd
import pytest
from numpy.testing import assert_allclose
from tiny import coded

from batchicl import AutoBatchICL
from batchicl.app.cli.inputs import InputFiles
from batchicl.app.cli.main import main

TEXTS, LABELS = coded(9)
OTHERS = coded(200, start=100)[0]


@pytest.fixture
def unlabelled_of(model_folder, tmp_path, monkeypatch):
    """Runs a command until it loads its model, and returns the unlabelled texts that it has found."""
    monkeypatch.chdir(tmp_path)

    class Stopped(Exception):
        pass

    def stop(inputs, **options):
        raise Stopped({text for (text,) in inputs.task.unlabelled})

    def run(command, count):
        pd.DataFrame({"text": TEXTS + OTHERS[:count]}).to_csv("all.csv", index=False)
        pd.DataFrame({"text": [*TEXTS, "left open"], "label": [*LABELS, None]}).to_csv("partly.csv", index=False)
        records = [
            {"row": at + 2, "file": "all.csv", "text": text, "label": label, "random": True}
            for at, (text, label) in enumerate(zip(TEXTS, LABELS, strict=True))
        ]
        (tmp_path / "labels.jsonl").write_text("\n".join(map(json.dumps, records)))
        with pytest.raises(Stopped) as stopped:
            main([*command.split(), f"--model={model_folder}"])
        return stopped.value.args[0] - set(TEXTS)

    monkeypatch.setattr(InputFiles, "load_model", stop)
    return run


@pytest.mark.parametrize("count", [3, 200])
@pytest.mark.parametrize(
    "command",
    [
        "fit --examples labels.jsonl --save m",
        "fit --examples labels.jsonl --save m --prior unlabelled",
        "quality --examples labels.jsonl",
        "predict --examples labels.jsonl --input all.csv --unlabelled all.csv",
        "summarise all.csv --examples labels.jsonl --unlabelled all.csv",
    ],
)
def test_a_fit_learns_from_the_file_of_its_labels_and_any_command_from_one_that_is_named(unlabelled_of, command, count):
    assert unlabelled_of(command, count) == set(OTHERS[:count])


@pytest.mark.parametrize(
    "command",
    [
        "predict --examples labels.jsonl --input all.csv",
        "summarise all.csv --examples labels.jsonl",
        "serve --examples labels.jsonl --port 0",
        "fit --examples labels.jsonl --save m --unlabelled none",
        "predict --examples partly.csv --input all.csv --unlabelled none",
        "distill --examples partly.csv --input all.csv --save m --unlabelled none",
    ],
)
def test_an_answering_command_learns_from_no_file_and_none_turns_all_off(unlabelled_of, command):
    assert unlabelled_of(command, 200) == set()


def test_rows_with_no_label_are_unlabelled_texts_and_a_teacher_adds_its_input(unlabelled_of):
    assert unlabelled_of("predict --examples partly.csv --input all.csv", 200) == {"left open"}
    assert unlabelled_of("distill --examples partly.csv --input all.csv --save m", 100) == {"left open", *OTHERS[:100]}


def test_predict_gives_the_answers_of_python_whatever_the_length_of_its_input(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"text": TEXTS, "label": LABELS}).to_csv("examples.csv", index=False)
    expected = AutoBatchICL.from_pretrained(model_folder, dtype="float32").fit(TEXTS, LABELS).predict_proba(OTHERS)
    for count in (5, 200):
        pd.DataFrame({"text": OTHERS[:count]}).to_csv("in.csv", index=False)
        flags = "--examples=examples.csv --input=in.csv --output=out.csv --probabilities --dtype=float32"
        assert main(["predict", f"--model={model_folder}", *flags.split()]) == 0
        assert_allclose(pd.read_csv("out.csv").filter(like="probability_"), expected[:count], atol=1e-3)
