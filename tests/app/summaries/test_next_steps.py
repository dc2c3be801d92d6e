"""The commands that are recommended can be pasted as they are, and the install and the model can run them."""

import shlex
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from checking import answer, fill_in, open_checks, run, summarise
from tiny import coded

from batchicl import AutoBatchICL
from batchicl.app.cli.main import build_parser, main
from batchicl.app.cli.next_commands import write_command
from batchicl.app.summaries import class_summary
from batchicl.app.summaries.topics.clusters import Topic

ROOT = Path(__file__).parents[3]
STUDENT = str(ROOT / "tests/format_4/student")


TEXTS, LABELS = coded(120, 100)
LABEL_OF = dict(zip(TEXTS, LABELS, strict=True))


@pytest.fixture
def months(tmp_path, monkeypatch):
    """Write two exports of one name, whose text column cannot be guessed."""
    monkeypatch.chdir(tmp_path)
    names = ["jan/my export.csv", "feb/my export.csv"]
    for name, texts in zip(names, (TEXTS[:60], TEXTS[60:]), strict=True):
        Path(name).parent.mkdir()
        pd.DataFrame({"team": ["north side", "south side"] * 30, "said": texts}).to_csv(name, index=False)
    return names


@pytest.fixture
def no_server(monkeypatch):
    monkeypatch.setattr("batchicl.utils.extras.find_spec", lambda name: None)


@pytest.fixture
def new_topic(monkeypatch):
    """Make every summary report a topic in the last rows of the first file and the first rows of the second."""
    original = class_summary._summarise_classes
    rows = [58, 59, 60, 61, 62, 63]
    topic = Topic(rows, ["a text"], ["a"], {}, to_label=rows)
    monkeypatch.setattr(
        class_summary, "_summarise_classes", lambda *given: replace(original(*given), unfamiliar=[topic])
    )


def words_of(command):
    program, *words = shlex.split(command)
    assert program == "batchicl"
    return words


def next_command(printed):
    return printed.rpartition("Next: ")[2].strip()


def paste(commands):
    """Run the commands, and fill in each sheet as soon as it is written."""
    for words in map(words_of, commands):
        assert main(words) == 0
        if words[0] == "suggest":
            fill_in(words[-1], LABEL_OF)


def test_checks_and_then_more_checks_are_asked_for_with_all_of_the_users_flags(months, no_server, monkeypatch):
    monkeypatch.setattr("batchicl.app.summaries.shares.NARROW", 0)
    flags = ["--model", STUDENT, "--by", "team", "--text-column", "said", "--report", "s.html"]
    *checks, again = summarise(*months, *flags).next_step.splitlines()
    assert [words_of(command)[-1] for command in checks] == ["my_export_checked.csv", "my_export_2_checked.csv"]
    paste([*checks, again])
    assert Path("s.html").exists() and words_of(again)[words_of(again).index("--by") + 1] == "team"
    assert summarise(*words_of(again)[1:]).checks == 100

    run("suggest", months[0], "--check", "--text-column=said", "--count=10", "--output=few.csv")
    fill_in("few.csv", LABEL_OF)
    first = summarise(*months, *flags, "--checked", "my_export_2_checked.csv", "few.csv")
    *more, again = first.next_step.splitlines()
    assert {words_of(command)[-1] for command in more} == {"few.csv", "my_export_2_checked.csv"}
    paste(more)
    assert first.checks + first.more_checks / 2 <= summarise(*words_of(again)[1:]).checks


def test_next_months_export_of_the_same_name_gets_its_own_checks_and_keeps_the_earlier_ones(months, no_server):
    flags = ["--model", STUDENT, "--text-column", "said"]
    paste(summarise(months[0], *flags).next_step.splitlines())
    check, again = summarise(*months, *flags, "--checked", "my_export_checked.csv").next_step.splitlines()
    assert words_of(check)[1] == months[1] and words_of(check)[-1] == "my_export_2_checked.csv"
    paste([check])
    assert summarise(*words_of(again)[1:]).checks == 100


def test_the_page_that_is_recommended_for_earlier_answers_opens_with_their_classes(months):
    run("predict", "--model", STUDENT, "--input", *months, "--text-column=said", "--output=out.csv")
    check, _ = summarise("out.csv", "--text-column=said").next_step.splitlines()
    assert check == "batchicl label out.csv --check --text-column said --output out_checked.jsonl"
    assert open_checks(*words_of(check)[1:]).classes.names == sorted(set(pd.read_csv("out.csv")["prediction"]))


@pytest.mark.parametrize("has_model", [True, False])
def test_suggest_ends_with_the_summary_of_its_checks(months, has_model, capsys):
    run("predict", "--model", STUDENT, "--input", months[0], "--text-column=said", "--output=out.csv")
    source = [months[0], "--model", STUDENT] if has_model else ["out.csv"]
    run("suggest", *source, "--check", "--text-column=said", "--output=c.csv")
    run("suggest", *source, "--check", "--output=c.csv")
    fill_in("c.csv", LABEL_OF)
    assert summarise(*words_of(next_command(capsys.readouterr().err))[1:]).checks == 32


def test_the_page_ends_with_the_summary_of_its_checks(months, monkeypatch, capsys):
    def use_page(session, listener):
        answer(session, 10, LABEL_OF)

    monkeypatch.setattr("batchicl.app.labelling.routes.application", lambda session, token: session)
    monkeypatch.setattr("batchicl.app.serving.listening.serve", use_page)
    monkeypatch.setattr("os._exit", lambda status: None)
    run("label", months[0], "--model", STUDENT, "--check", "--text-column=said", "--output=c.jsonl", "--no-browser")
    assert summarise(*words_of(next_command(capsys.readouterr().err))[1:]).checks == 10


def test_checks_with_no_model_end_with_no_command_that_would_fail(months, capsys):
    run("suggest", months[0], "--check", "--text-column=said", "--output=c.csv")
    assert "Next" not in capsys.readouterr().err


@pytest.mark.parametrize("is_saved", [True, False])
def test_a_new_topics_rows_are_labelled_and_added(months, new_topic, model_folder, is_saved, capsys):
    if is_saved:
        AutoBatchICL.from_pretrained(model_folder).fit(*coded(9)).save_pretrained("router")
        flags = ["--model", "router", "--text-column=said"]
    else:
        pd.DataFrame(dict(zip(("said", "label"), coded(9), strict=True))).to_csv("examples.csv", index=False)
        flags = ["--model", str(model_folder), "--examples=examples.csv", "--text-column=said"]
    commands = summarise(*months, *flags).next_step.splitlines()
    assert commands[-2] == (
        "batchicl suggest 'feb/my export.csv' --model router --text-column said --rows 2 3 4 5 --output new_topic.csv"
    )
    paste(commands)
    assert pd.read_csv("new_topic.csv")["text"].tolist() == TEXTS[60:64]
    assert len(AutoBatchICL.from_pretrained("router").predictor_.task) == 13
    printed = capsys.readouterr()
    assert next_command(printed.err).startswith("batchicl fit --examples new_topic.csv --add --model router")
    after_fit = next_command(printed.out)
    assert "--model router" in after_fit and main(words_of(after_fit)) == 0


def test_a_student_is_not_asked_to_learn_a_new_topic(months, new_topic):
    steps = summarise(*months, "--model", STUDENT, "--text-column=said").next_step
    assert [words_of(command)[0] for command in steps.splitlines()] == ["label", "label", "summarise"]


def test_from_topics_to_a_saved_model_every_command_has_the_users_lm(months, no_server, model_folder, capsys):
    command = summarise(months[0], "--model", str(model_folder), "--text-column=said").next_step
    Path("router").mkdir()
    paste([command])
    assert str(model_folder) in command
    paste([next_command(capsys.readouterr().err)])
    assert len(AutoBatchICL.from_pretrained("router_2").predictor_.task) == 16
    assert main(words_of(next_command(capsys.readouterr().out))) == 0


def test_quality_ends_with_a_fit_of_the_same_model_and_that_with_its_answers(months, model_folder, capsys):
    pd.DataFrame({"said": TEXTS[:12], "verdict": LABELS[:12], "other": "x y"}).to_csv("examples.csv", index=False)
    flags = ["--text-column=said", "--label-column=verdict", "--instruction=Route it."]
    run("quality", "--examples=examples.csv", "--model", str(model_folder), *flags)
    for _ in range(2):
        paste([next_command(capsys.readouterr().out)])
    assert AutoBatchICL.from_pretrained("router").predictor_.task.spec.instruction == "Route it."
    assert len(pd.read_csv("answers.csv")) == 12


def test_awkward_values_come_back_as_they_were():
    values = {"output": "a b.jsonl", "classes": ["-1", "it's; $(x)"], "chat": False, "progress": False, "check": True}
    parsed = vars(build_parser().parse_args(words_of(write_command("label", ["-in.csv"], values))))
    assert {name: parsed[name] for name in values} == values and parsed["input"] == "./-in.csv"


def test_rows_are_added_by_number_with_no_lm_and_beyond_the_sample(months, monkeypatch, capsys):
    monkeypatch.setattr("batchicl.app.labelling.labels_file.MAX_ROWS", 2)
    monkeypatch.delattr("batchicl.app.cli.inputs.load_lm_model")
    command = ["suggest", months[0], "--text-column=said", "--output=l.csv", "--rows"]
    run(*command, "61", "2", "30")
    run(*command, "2", "7")
    sheet = pd.read_csv("l.csv")
    assert sheet["row"].tolist() == [61, 2, 30, 7] and not sheet["random"].any()
    assert sheet["text"].tolist() == [TEXTS[row - 2] for row in sheet["row"]]
    assert main([*command, "1", "62"]) == 2 and "has no rows 1, 62" in capsys.readouterr().err
    assert main([*command, "3", "--check"]) == 2 and "Leave out --check" in capsys.readouterr().err
