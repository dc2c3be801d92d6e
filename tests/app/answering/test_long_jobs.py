import errno
import os
import shutil
import socket
import subprocess
import sys
import time

import pytest
import torch
from filelock import FileLock
from numpy.testing import assert_allclose
from tiny import LABELS, QUERIES, TEXTS, tiny_model, tiny_tokenizer, wrap

from batchicl.aggregators import ReaderAggregator
from batchicl.app.answering import jobs
from batchicl.app.answering.columns import OutputColumns
from batchicl.app.answering.journal import Journal
from batchicl.app.cli.main import main

CHAT = "{% for m in messages %}<|turn|>{{ m.content }}<|end|>{% endfor %}"
ROWS = 5 * jobs.PAGE_ROWS - 3


@pytest.fixture
def command(tmp_path, model_folder, labelled_file):
    (tmp_path / "input.csv").write_text("id,text\n" + "".join(f"{n},Order {n % 97} is late\n" for n in range(ROWS)))
    files = ["--examples", labelled_file, "--input", tmp_path / "input.csv", "--output", tmp_path / "out.csv"]
    return ["predict", "--model", str(model_folder), "--device", "cpu", "--dtype", "float32", *map(str, files)]


def changed(command, flag, *values):
    """The flag takes the place of an earlier one, since a flag for one file refuses a second."""
    at = command.index(flag) if flag in command else len(command)
    return [*command[:at], flag, *values, *command[at + 2 :]]


@pytest.fixture
def unbroken(command, tmp_path):
    assert main(changed(command, "--output", str(tmp_path / "unbroken.csv"))) == 0
    return (tmp_path / "unbroken.csv").read_text()


def fail_at(patch, owner, name, call, error):
    """Returns the list of calls."""
    original, calls = getattr(owner, name), []

    def failing(*arguments):
        calls.append(arguments)
        if len(calls) == call:
            raise error
        return original(*arguments)

    patch.setattr(owner, name, failing)
    return calls


def assert_same_rows(ours, theirs):
    """Another number of threads, or a repeated text that is read again in another batch, may move a last decimal."""
    ours, theirs = ([line.rsplit(",", 1) for line in text.splitlines()[1:]] for text in (ours, theirs))
    assert [start for start, _ in ours] == [start for start, _ in theirs]
    assert_allclose([float(end) for _, end in ours], [float(end) for _, end in theirs], atol=2e-4)


FULL_DISK = OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("owner", "name", "call", "error", "left"),
    [
        (OutputColumns, "__call__", 3, KeyboardInterrupt(), 3),
        (Journal, "append", 4, FULL_DISK, 2),
        (jobs, "write_table", 1, FULL_DISK, 0),
    ],
)
def test_a_broken_job_resumes_where_it_was(command, unbroken, tmp_path, monkeypatch, owner, name, call, error, left):
    with monkeypatch.context() as patch:
        fail_at(patch, owner, name, call, error)
        assert main(command) != 0
    assert not (tmp_path / "out.csv").exists()
    with (tmp_path / "out.csv.partial/journal.jsonl").open("a") as journal:
        journal.write('\n{"answers": [["torn')
    calls = fail_at(monkeypatch, OutputColumns, "__call__", None, None)
    assert main(command) == 0
    assert len(calls) == left
    assert_same_rows((tmp_path / "out.csv").read_text(), unbroken)
    assert not (tmp_path / "out.csv.partial").exists()


@pytest.mark.slow
def test_a_killed_job_resumes(command, unbroken, tmp_path, capsys, monkeypatch):
    code = f"""
import pathlib, time
from batchicl.app.answering import jobs
from batchicl.app.cli.main import main
append = jobs.Journal.append

def stalling(journal, page):
    if journal.pages == 2:
        pathlib.Path({str(tmp_path / "stalled")!r}).touch()
        time.sleep(600)
    append(journal, page)

jobs.Journal.append = stalling
main({command!r})
"""
    with subprocess.Popen([sys.executable, "-c", code]) as process:
        while process.poll() is None and not (tmp_path / "stalled").exists():
            time.sleep(0.1)
        process.kill()
    assert not (tmp_path / "out.csv").exists()
    calls = fail_at(monkeypatch, OutputColumns, "__call__", None, None)
    assert main(command) == 0
    assert f"Resuming after {2 * jobs.PAGE_ROWS} rows" in capsys.readouterr().err
    assert len(calls) == 3
    assert_same_rows((tmp_path / "out.csv").read_text(), unbroken)


@pytest.mark.slow
def test_changes_are_noticed(command, tmp_path, model_folder, labelled_file, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        fail_at(patch, OutputColumns, "__call__", 2, KeyboardInterrupt())
        assert main(command) == 130
    tiny_model(num_hidden_layers=2).save_pretrained(tmp_path / "other")
    tiny_tokenizer().save_pretrained(tmp_path / "other")
    for name, tokenizer in {"bos": tiny_tokenizer(bos=True), "chat": tiny_tokenizer(chat_template=CHAT)}.items():
        tokenizer.save_pretrained(shutil.copytree(model_folder, tmp_path / name))
    (tmp_path / "edited.csv").write_text(labelled_file.read_text().replace("late", "early"))
    changes = {
        "the input": ["--input", str(tmp_path / "edited.csv")],
        "the examples": ["--examples", str(tmp_path / "edited.csv")],
        "the wording": ["--instruction", "Sort it."],
        "the model": ["--model", str(tmp_path / "other")],
        "the tokenizer": ["--model", str(tmp_path / "bos")],
        "the chat template": ["--model", str(tmp_path / "chat"), "--chat"],
        "the aggregator": ["--aggregator", "mean"],
        "the answer options": ["--top-k", "2"],
    }
    for name, flags in changes.items():
        assert main(changed(command, *flags)) == 2
        assert f"changed: {name}. " in capsys.readouterr().err
    (tmp_path / "input.csv").write_text((tmp_path / "input.csv").read_text().replace("\n", "\n\n", 1))
    calls = fail_at(monkeypatch, OutputColumns, "__call__", None, None)
    assert main(command) == 2
    assert "changed: the input. " in capsys.readouterr().err and not calls
    assert main([*command, "--top-k", "2", "--restart"]) == 0


def test_an_input_that_changes_under_a_job_gives_no_output(command, tmp_path, monkeypatch, capsys):
    write, rows = jobs.write_table, tmp_path / "input.csv"
    edited = rows.read_text().replace("late", "early")
    monkeypatch.setattr(jobs, "write_table", lambda *arguments: [rows.write_text(edited), write(*arguments)])
    assert main(command) == 2
    assert "changed while the job ran" in capsys.readouterr().err
    assert not (tmp_path / "out.csv").exists()


def test_two_jobs_cannot_share_an_output(command, tmp_path, capsys):
    with FileLock(tmp_path / "out.csv.partial/lock"):
        assert main(command) == 2
    assert "Another process" in capsys.readouterr().err


@pytest.mark.slow
def test_two_processes_write_what_one_does(command, unbroken, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:  # and they take over from it
        fail_at(patch, OutputColumns, "__call__", 3, KeyboardInterrupt())
        main(command)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = os.environ | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
    result = subprocess.run(
        [sys.executable, *launcher, "-m", "batchicl", *command], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("Wrote") == 1
    assert_same_rows((tmp_path / "out.csv").read_text(), unbroken)


def with_memory_for(lm, tokens, error=torch.OutOfMemoryError):
    def check(module, arguments):
        if arguments[0].numel() > tokens:
            raise error("DefaultCPUAllocator: can't allocate memory")

    lm.get_input_embeddings().register_forward_pre_hook(check)
    return lm


@pytest.mark.parametrize(("aggregator", "error"), [("reader", torch.OutOfMemoryError), ("mean", RuntimeError)])
@pytest.mark.slow
def test_a_batch_that_runs_out_of_memory_is_tried_smaller(aggregator, error):
    queries = [f"{text} {n}" for n, text in enumerate(QUERIES * 9)]
    expected = wrap(tiny_model(), aggregator).fit(TEXTS, LABELS).predict_proba(queries)
    model = wrap(with_memory_for(tiny_model(), 150, error), aggregator).fit(TEXTS, LABELS)
    assert_allclose(model.predict_proba(queries), expected, atol=1e-4)
    assert model.engine.backbone.batch_tokens < 768


@pytest.mark.slow
def test_a_text_too_long_for_memory_alone_has_no_answer(lm):
    model = wrap(lm, ReaderAggregator.from_pretrained(passages=False)).fit(TEXTS, LABELS)
    expected = model.predict_proba(QUERIES)
    with_memory_for(lm, 200)
    with pytest.warns(UserWarning, match=r"no answer \(index 0\).* too long for the memory"):
        found = model.predict_proba(["late parcel " * 130, *QUERIES])
    assert_allclose(found, [[float("nan")] * 4, *expected], atol=1e-4)
    with_memory_for(lm, 0)
    with pytest.raises(MemoryError, match="smaller model"):
        model.predict(QUERIES)
