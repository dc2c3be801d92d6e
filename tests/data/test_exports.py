"""Files as tools export them, and the other ways in which people write labels. All are of our own making."""

import csv
import io
import json
from argparse import ArgumentParser

import pytest

from batchicl.app.cli.inputs import InputFiles
from batchicl.app.cli.main import COMMANDS

ONE = {"It broke": "refund", "So good": "praise", "Money back": "refund"}
SEVERAL = {"It broke": ["late", "refund"], "So good": ["praise"], "Money back": ["refund"], "Where": ["late"]}


@pytest.fixture
def read(tmp_path, model_folder):
    def inputs(name, content, *flags, command="predict"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        parser = ArgumentParser()
        COMMANDS[command].add_flags(parser)
        parser.set_defaults(command=command)
        files = ["--examples", str(tmp_path / name), "--input", str(tmp_path / "in.csv"), "--model", str(model_folder)]
        (tmp_path / "in.csv").write_text("text\nHello\n")
        return InputFiles.read(parser.parse_args([*files, *flags]), command)

    return inputs


def table(*rows):
    buffer = io.StringIO()
    csv.writer(buffer).writerows(rows)
    return buffer.getvalue()


def lines(records):
    return "\n".join(map(json.dumps, records))


def as_list(label):
    return label if isinstance(label, list) else [label]


def label_studio(examples):
    def annotation(label, **more):
        return {"result": [{"from_name": "topic", "type": "choices", "value": {"choices": as_list(label)}}], **more}

    tasks = [
        {
            "id": n,
            "data": {"text": text, "source": "web"},
            "annotations": [annotation(label), annotation("x", was_cancelled=True)],
        }
        for n, (text, label) in enumerate(examples.items())
    ]
    return "a.json", json.dumps(
        [*tasks, {"id": 9, "data": {"text": "Open"}, "annotations": [], "predictions": [annotation("x")]}]
    )


def label_studio_rows(examples):
    for n, (text, label) in enumerate([*examples.items(), ("Open", [None])]):
        value = as_list(label)[0] if len(as_list(label)) == 1 else {"choices": label}
        yield {
            "annotation_id": n,
            "annotator": 1,
            "created_at": "2024-05-01",
            "id": n,
            "lead_time": 2.5,
            "team": value,
            "text": text,
        }


def label_studio_min(examples):
    return "a.json", json.dumps(list(label_studio_rows(examples)))


def label_studio_csv(examples):
    rows = list(label_studio_rows(examples))
    return "a.csv", table(
        rows[0], *([json.dumps(cell) if isinstance(cell, dict) else cell for cell in row.values()] for row in rows)
    )


def label_studio_few_columns(examples):
    cells = (
        [row["text"], json.dumps(row["team"]) if isinstance(row["team"], dict) else row["team"]]
        for row in label_studio_rows(examples)
    )
    return "a.csv", table(["text", "team"], *cells)


def argilla_rows(examples):
    for n, (text, label) in enumerate(examples.items()):
        statuses = ["submitted"] * 3 + ["discarded", "draft"]
        responses = {"topic.responses": [label, label, "x", "x", "x"], "topic.responses.status": statuses}
        yield {"id": n, "status": "completed", "text": text, "topic.suggestion": "x"} | responses
    yield {"id": 9, "status": "pending", "text": "Open", "topic.suggestion": "x"} | {
        "topic.responses": ["x"],
        "topic.responses.status": ["discarded"],
    }


def argilla(examples):
    return "a.jsonl", lines(argilla_rows(examples))


def argilla_csv(examples):
    rows = list(argilla_rows(examples))
    return "a.csv", table(rows[0], *(row.values() for row in rows))


def argilla_nested(examples):
    def nested(row):
        pairs = zip(row["topic.responses"], row["topic.responses.status"], strict=True)
        responses = {"topic": [{"value": value, "status": status, "user_id": "u"} for value, status in pairs]}
        return {"id": row["id"], "fields": {"text": row["text"]}, "responses": responses, "suggestions": {}}

    return "a.json", json.dumps(list(map(nested, argilla_rows(examples))))


def doccano(examples):
    pairs = enumerate([*examples.items(), ("Open", [])])
    return "a.jsonl", lines(
        {"id": n, "text": text, "label": as_list(label), "Comments": []} for n, (text, label) in pairs
    )


def doccano_csv(examples):
    rows = (
        [n, text, "#".join(as_list(label)), ""] for n, (text, label) in enumerate([*examples.items(), ("Open", [])])
    )
    return "a.csv", table(["id", "text", "label", "Comments"], *rows)


def prodigy(examples):
    accepted = [(text, each, "accept") for text, label in examples.items() for each in as_list(label)]
    decisions = [*accepted, ("So good", "refund", "reject"), ("Open", "praise", "ignore"), ("Open", "refund", "reject")]
    return "a.jsonl", lines(
        {"text": t, "label": y, "answer": a, "_task_hash": n} for n, (t, y, a) in enumerate(decisions)
    )


def prodigy_choice(examples):
    rows = [
        {"text": text, "accept": as_list(label), "options": [], "answer": "accept"} for text, label in examples.items()
    ]
    return "a.jsonl", lines([*rows, {"text": "Open", "accept": ["praise"], "options": [], "answer": "reject"}])


def fasttext(examples):
    rows = (" ".join([*(f"__label__{each}" for each in as_list(label)), text]) for text, label in examples.items())
    return "a.train", "\n".join([*rows, "Open"])


@pytest.mark.parametrize("examples", [ONE, SEVERAL], ids=["one", "several"])
@pytest.mark.parametrize(
    "export",
    [
        *(
            label_studio,
            label_studio_min,
            label_studio_csv,
            label_studio_few_columns,
            argilla,
            argilla_csv,
            argilla_nested,
        ),
        *(doccano, doccano_csv, prodigy, prodigy_choice, fasttext),
    ],
)
def test_a_tools_export_gives_its_examples_and_its_unlabelled_text(read, export, examples):
    task = read(*export(examples)).task
    assert (dict(task.listed()), task.unlabelled) == (examples, [("Open",)])


def test_annotators_are_outvoted_and_a_tie_is_no_example(read):
    votes = [(1, "a", "x"), (1, "a", "y"), (1, "a", "y"), (2, "b", "x"), (3, "c", "x"), (3, "c", "y")]
    content = table(
        ["id", "text", "team", "annotator", "annotation_id"], *([*vote, n, n] for n, vote in enumerate(votes))
    )
    with pytest.warns(UserWarning, match=r"votes tie \(row 6"):
        assert dict(read("a.csv", content).task.listed()) == {"a": "y", "b": "x"}


def test_prodigy_with_one_label_is_a_question_of_yes_or_no(read):
    rows = ({"text": answer, "label": "DOCS", "answer": answer} for answer in ("accept", "reject", "ignore"))
    assert dict(read("a.jsonl", lines(rows)).task.listed()) == {"accept": "DOCS", "reject": "not DOCS"}


def test_qualtrics_extra_header_rows_are_no_examples(read):
    head = [
        ["ResponseId", "Q1", "Q2"],
        ["Response ID", "Tell us more", "Which team?"],
        [f'{{"ImportId":"{n}"}}' for n in "abc"],
    ]
    content = table(*head, *(["R_1", *pair] for pair in ONE.items()))
    assert dict(read("a.csv", content, "--text-column=Q1", "--label-column=Q2").task.listed()) == ONE


@pytest.mark.parametrize(
    "titles", [("Labels", "Labels"), ("label", "label2"), ("label 1", "label 2"), ("Team", "Team.1")]
)
def test_a_repeated_or_numbered_label_column(read, titles):
    content = table(["text", *titles], *([text, *labels, ""][:3] for text, labels in SEVERAL.items()))
    assert dict(read("a.csv", content).task.listed()) == SEVERAL
    if titles[0] == titles[1]:
        assert dict(read("a.csv", content, "--label-column", titles[0]).task.listed()) == SEVERAL


@pytest.mark.parametrize(
    "written",
    [
        ";".join,
        "#".join,
        "|".join,
        "\n".join,
        ", ".join,
        " / ".join,
        lambda labels: "{" + ",".join(labels) + "}",
        lambda labels: f"[{', '.join(labels)}]",
    ],
)
def test_a_cell_is_split_if_its_parts_are_labels_elsewhere(read, written):
    content = table(["text", "label"], *([text, written(labels)] for text, labels in SEVERAL.items()))
    assert dict(read("a.csv", content).task.listed()) == SEVERAL


@pytest.mark.parametrize(
    ("cell", "separator"), [("a;b", ";"), ("a#b", "#"), ("a\nb", r"\n"), ("a, c", ","), ("{a,b}", ",")]
)
def test_otherwise_it_is_named_and_the_advice_works(read, cell, separator):
    content = table(["text", "label"], ["one", "c"], ["two", cell], ["three", "d"], ["four", "d"])
    with pytest.raises(ValueError, match=r"Row 3 of .*a.csv has the label .*--label-separator none"):
        read("a.csv", content)
    assert cell in read("a.csv", content, "--label-separator", "none").task.classes
    assert "a" in read("a.csv", content, "--label-separator", separator).task.classes


def test_classes_with_such_marks_stay_whole(read):
    labels = ["C#", "Sci/Tech", "Food, drink", "N/A", "[spam]"]
    assert read("a.csv", table(["text", "label"], *enumerate(labels * 2))).task.classes == tuple(sorted(labels))


@pytest.mark.parametrize(
    "tick", ["\N{CHECK MARK}", "\N{HEAVY CHECK MARK}\N{VARIATION SELECTOR-16}", "\N{WHITE HEAVY CHECK MARK}"]
)
def test_ticks(read, tick):
    names = ["late", "praise", "refund"]
    content = table(
        ["text", *names], *([text, *(tick * (name in labels) for name in names)] for text, labels in SEVERAL.items())
    )
    assert dict(read("a.csv", content).task.listed()) == SEVERAL


@pytest.mark.parametrize("form", ["[{}, {}, {}]", "[{}. {}. {}.]", "{} {} {}"])
def test_a_vector_in_a_cell(read, form):
    content = table(
        ["text", "label"], ["a", form.format(1, 0, 1)], ["b", form.format(0, 1, 0)], ["c", form.format(0, 0, 0)]
    )
    assert dict(read("a.csv", content).task.listed()) == {"a": [0, 2], "b": [1], "c": []}


@pytest.mark.parametrize(
    ("content", "examples"),
    [
        ("text,label\na,x\nb,\nc,y\n", {"a": "x", "c": "y"}),
        ("text,team\na,x\nb,\nc,y\n", {"a": "x", "c": "y"}),
        ("text,x,y\na,1,0\nb,,\nc,0,1\nd,0,0\n", {"a": ["x"], "c": ["y"], "d": []}),
    ],
)
def test_a_partly_labelled_file(read, content, examples):
    task = read("a.csv", content).task
    assert (dict(task.listed()), task.unlabelled) == (examples, [("b",)])


def test_the_limit_on_examples_counts_only_labelled_rows(read):
    assert len(read("a.csv", "text,label\na,x\nb,y\n" + "".join(f"t{n},\n" for n in range(6000))).task) == 2


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["02139", "94110"], ["02139", "94110"]),
        (["10001", "94110"], ["10001", "94110"]),
        (["7.50", "n/a", "1,200.75"], [7.5, None, 1200.75]),
        (["7,50", "1.200"], [7.5, 1200]),
        (["45000", "52000"], [45000, 52000]),
        (["TRUE", "false"], [True, False]),
    ],
)
def test_answers_from_columns_keep_their_meaning(read, cells, values):
    content = table(["text", "item", "value"], *([n, "tea", cell] for n, cell in enumerate(cells)))
    inputs = read("a.csv", content, "--label-column=item", "--label-column=value", command="generate")
    assert repr([label.get("value") for label in inputs.task.labels]) == repr(values)
    assert f"value ({ {str: 'string', bool: 'boolean'}.get(type(values[0]), 'number') })" in inputs.describe()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('text,label\nok,x\n"Great,x\nA 27",y\n', "Row 3 of .* opens a quote"),
        ('id\ttext\tlabel\n1\t"Great\tx\n2\tA 27"\ty\n', "Row 2 of .* opens a quote"),
        ("text,label,note\nFine,x\nI love it, but it broke,y\n", "Row 3 of .* seems to continue"),
        ("text,label\nFine,x\nI love it, but it broke,\n", "Row 3 of .* seems to continue"),
        ("hello there\nit broke\n\nreview\nbye now\n", "row 4 .* may be the header"),
        ("text,billing,login,category\na,1,0,0\nb,0,1,1\n", "several columns of 0s and 1s.*--label-column"),
        ("text,billing,login\na,1,0\nb,0,1\nc,n/a,1\n", "Row 4 of .* 'n/a' for the label 'billing'"),
    ],
)
def test_no_row_or_column_is_lost_in_silence(read, content, message):
    with pytest.raises(ValueError, match=message):
        read("a.csv", content)


@pytest.mark.filterwarnings("ignore:Reading")
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((text, "cp1252") for text in ("¿Dónde está?", "Größe falsch", "I paid £5")),
        ("Il pacco non è ancora arrivato. Perché è così in ritardo? Vorrei un rimborso al più presto.", "cp1252"),
        ("Где мой заказ? Я жду его уже две недели. " * 8, "cp1251"),  # noqa: RUF001
        ("Gdzie jest moja przesyłka? Proszę o zwrot pieniędzy. " * 6, "cp1250"),
    ],
)
def test_windows_files(read, text, encoding):
    assert read("a.csv", f"text,label\n{text},x\nok,y\n".encode(encoding)).task.texts[0] == (text.strip(),)


def test_errors_name_the_file_at_fault(read, tmp_path):
    answers = lines({"text": text, "answer": {"n": n}} for n, text in enumerate("abc"))
    (tmp_path / "bad.json").write_text('{"type": "object", "properties": {"n": {"type": "numeral"}}}')
    (tmp_path / "strict.json").write_text('{"type": "object", "properties": {"n": {"maximum": 1}}}')
    (tmp_path / "none.csv").write_text("text\n")
    (tmp_path / "checked.csv").write_text("text,x,y\nq,1,0\nr,0,1\n")
    for content, flags, message in [
        (answers, ["--schema", str(tmp_path / "bad.json")], "In .*bad.json: This schema"),
        (answers, ["--schema", str(tmp_path / "strict.json")], "a.jsonl: the label in line 3 does not fit"),
        (answers.replace("2}", "NaN}"), [], "Line 3 of .*a.jsonl has no valid JSON"),
        (lines({"text": "a", "answer": each} for each in ('{"a": 1}', '{"a": ', '{"a"')), [], "Line 2 of"),
    ]:
        with pytest.raises(ValueError, match=message):
            read("a.jsonl", content, *flags, command="generate")
    for flag, name, message in [
        ("--unlabelled", "none", "none.csv has no texts"),
        ("--calibration", "checked", "no column for the label 'z'"),
    ]:
        with pytest.raises(ValueError, match=message):
            read("a.csv", "text,x,y,z\na,1,0,0\nb,0,1,1\n", flag, str(tmp_path / f"{name}.csv"))


def test_shares_may_be_typed_with_commas(read):
    assert read("a.csv", "text,label\na,x\nb,y\n", "--prior", "x=0.9,y=0.1").task.prior == {"x": 0.9, "y": 0.1}
