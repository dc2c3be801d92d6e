"""`batchicl fit --teacher`, against a stand-in server."""

import json
import shlex
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
from chat_server import ChatServer, fails, labels, says
from numpy.testing import assert_allclose
from tiny import coded

from batchicl import AutoBatchICL, ChatTeacher
from batchicl.app.cli.inputs import InputFiles
from batchicl.app.cli.main import main
from batchicl.app.labelling import next_step
from batchicl.app.teaching import chat_endpoint
from batchicl.app.teaching.teacher_flags import Tuition
from batchicl.data.labels_input import find_labels_file
from batchicl.utils import extras

TEXTS, LABELS = coded(9)
OTHERS, OTHER_LABELS = coded(30, start=100)
TRUTH = dict(zip(TEXTS + OTHERS, LABELS + OTHER_LABELS, strict=True))
KEY = "sk-Zq81xLm4Tt09PwYv"


def rightly(request):
    return labels(TRUTH[request.text])


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(chat_endpoint, "FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setenv("BATCHICL_TEACHER_KEY", KEY)
    with ChatServer(rightly) as server:
        yield server


@pytest.fixture
def fit(server, model_folder, tmp_path, monkeypatch):
    """Runs `fit` among some files. TEACHER in its flags stands for those that name the stand-in."""
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"text": TEXTS + OTHERS}).to_csv("all.csv", index=False)
    pd.DataFrame({"text": TEXTS, "label": LABELS}).to_csv("labelled.csv", index=False)
    pd.DataFrame({"text": TEXTS + OTHERS[:5], "label": LABELS + [None] * 5}).to_csv("partly.csv", index=False)
    records = [
        {"row": at + 2, "file": "all.csv", "text": text, "label": TRUTH[text], "random": True}
        for at, text in enumerate(TEXTS)
    ]
    Path("labels.jsonl").write_text("\n".join(map(json.dumps, records)))
    Path("empty.txt").write_text("\n")

    def run(flags):
        flags = flags.replace("TEACHER", f"--teacher {server.url} --teacher-model some-model")
        model = [] if "--model" in flags else [f"--model={model_folder}"]
        return main(["fit", *model, "--cache-dir=cache", *shlex.split(flags)])

    return run


def sources(folder):
    return [example.source for example in AutoBatchICL.from_pretrained(folder, progress=False).examples_]


def test_it_learns_as_python_does_and_saves_no_address_or_key(fit, server, model_folder, capsys):
    Path("rules.md").write_text("Go by the last word, naïvely.", "utf-16")
    assert fit("--examples labels.jsonl TEACHER --budget 20 --guidelines rules.md --save v2") == 0
    printed = capsys.readouterr()
    assert "up to 20 rows" in printed.err and "Learned 12 labels from 20 calls" in printed.err
    assert "--teacher" not in printed.out and "batchicl " in printed.out
    assert "naïvely" in server.requests[0].body["messages"][0]["content"]
    assert sources("v2") == ["person"] * 9 + ["some-model"] * 12
    saved = b"".join(path.read_bytes() for path in Path("v2").iterdir())
    assert KEY.encode() not in saved and b"127.0.0.1" not in saved

    teacher = ChatTeacher("some-model", server.url, guidelines="Go by the last word, naïvely.", cache_dir="cache")
    model = AutoBatchICL.from_pretrained(model_folder, progress=False).fit(TEXTS, LABELS, unlabelled=TEXTS + OTHERS)
    model.learn_from(teacher, OTHERS, budget=20)
    assert len(server.requests) == 20
    assert_allclose(model.predict_proba(OTHERS), AutoBatchICL.from_pretrained("v2").predict_proba(OTHERS), atol=1e-4)


def test_after_a_break_a_rerun_costs_no_second_call_and_gives_one_warning(fit, server, capsys):
    command = "--examples labels.jsonl TEACHER --budget 20 --teacher-concurrency 1 --save v2 --quiet"
    server.respond = lambda request: rightly(request) if len(server.requests) <= 11 else fails(402)
    assert fit(command) == 2 and not Path("v2").exists()
    assert "11 answers so far are kept, so a rerun of this command costs no second call" in capsys.readouterr().err
    answered = server.asked[:11]
    server.requests.clear()
    server.respond = lambda request: rightly(request) if len(server.requests) > 2 else says("Hard to say.")
    assert fit(command) == 0 and len(server.asked) == 9 and not set(server.asked) & set(answered)
    printed = capsys.readouterr().err
    assert printed.count("gave no answer for 2 of the texts") == 1 and printed.count("Learned 10 labels") == 1

    server.requests.clear()
    server.respond = lambda request: rightly(request) if len(server.requests) <= 3 else fails(402)
    assert fit(f"{command} --no-disk-cache") == 2 and "3 answers so far are lost" in capsys.readouterr().err


def test_it_finds_the_rows_as_fit_does_and_from_a_saved_model(fit, monkeypatch, capsys):
    assert fit("--examples labels.jsonl --save v1") == 0
    assert fit("--model v1 TEACHER --save v2") == 2 and "--unlabelled FILE" in capsys.readouterr().err
    assert fit("--model v1 --unlabelled all.csv TEACHER --budget 10 --save v2") == 0
    assert sources("v2").count("some-model") == 5

    class Stopped(Exception):
        pass

    def stop(teacher, inputs, prepare=Tuition.prepare):
        raise Stopped({text for (text,) in prepare(teacher, inputs).rows})

    monkeypatch.setattr(Tuition, "prepare", stop)
    for flags, rows in {
        "--examples partly.csv": OTHERS[:5],
        "--examples partly.csv --unlabelled all.csv": OTHERS,
        "--model v1 --examples labels.jsonl": OTHERS,
        "--model v1 --add --examples labels.jsonl": OTHERS,
        "--model v1 --add --examples partly.csv": OTHERS[:5],
    }.items():
        with pytest.raises(Stopped) as stopped:
            fit(f"{flags} TEACHER --save v3")
        assert stopped.value.args[0] == set(rows), flags


def test_a_recommended_fit_sends_nothing_and_keeps_the_teachers_labels(fit, server, monkeypatch, capsys):
    def with_doubt(report, *arguments, choose=next_step.choose_next_step):
        return choose(replace(report, suspects=[SimpleNamespace(place=place)]), *arguments)

    place = next(iter(find_labels_file("labels.jsonl").row_names.values()))
    monkeypatch.setattr(next_step, "choose_next_step", with_doubt)
    monkeypatch.setattr(next_step, "choose_labeller", lambda output: "suggest")
    monkeypatch.setattr(next_step, "has_rows_left", lambda *arguments: False)
    assert fit("--examples labels.jsonl TEACHER --budget 10 --save v2") == 0
    command = capsys.readouterr().out.partition("batchicl fit ")[2].splitlines()[0]
    assert main(["fit", *shlex.split(command)]) == 0
    assert len(server.requests) == 10 and sources("v2").count("some-model") == 5


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--budget 30", "--budget needs a teacher"),
        ("--teacher http://127.0.0.1/v1", "--teacher-model NAME"),
        ("TEACHER --budget 0", "budget must be from 1"),
        ("TEACHER --budget 9999", "budget must be from 1"),
        ("TEACHER --guidelines lost.txt", "lost.txt"),
        ("TEACHER --guidelines empty.txt", "empty.txt is empty"),
        ("TEACHER --teacher-key-env UNSET_VARIABLE", "is not set"),
        ("TEACHER --unlabelled none", "no unlabelled rows"),
        ("TEACHER --unlabelled labelled.csv", "no unlabelled rows"),
        ("TEACHER --kind generation", "one or several labels"),
        ("TEACHER --aggregator mean", "does not support"),
    ],
)
def test_bad_flags_are_refused_before_the_lm_loads(fit, server, monkeypatch, capsys, flags, words):
    monkeypatch.setattr(InputFiles, "load_model", lambda *_: pytest.fail("loaded"))
    assert fit(f"--examples labels.jsonl --save v2 {flags}") == 2
    assert words in capsys.readouterr().err and not server.requests


def test_so_are_a_wrong_key_a_server_that_is_gone_and_a_missing_extra(fit, server, monkeypatch, capsys):
    def error():
        assert fit("--examples labels.jsonl --save v2 TEACHER") == 2
        return capsys.readouterr().err

    monkeypatch.setattr(InputFiles, "load_model", lambda *_: pytest.fail("loaded"))
    server.listing = fails(401, code="invalid_api_key")
    assert "refused the key" in error()
    server.__exit__()
    assert "cannot be reached" in error()
    monkeypatch.setattr(extras, "find_spec", lambda module: None)
    assert "pip install 'batchicl[teacher]'" in error()
