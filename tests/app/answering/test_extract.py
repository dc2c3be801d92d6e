"""`batchicl extract`, and the files that it reads."""

import json
from contextlib import nullcontext
from itertools import product

import datasets
import pandas as pd
import pytest
from fastapi.testclient import TestClient
from tiny import tagged, wrap

from batchicl import AutoBatchICL
from batchicl.app.answering.columns import OutputColumns, OutputOptions
from batchicl.app.cli.main import main
from batchicl.app.serving.routes import application
from batchicl.data.reading import read_labelled
from batchicl.data.spans import span_rows
from batchicl.task.span_words import words
from batchicl.task.task import Task

TEXT, TOKENS = "Ana Ruiz left New York", ["Ana", "Ruiz", "left", "New", "York"]
TRIPLES, TAGS = [[0, 8, "PER"], [14, 22, "LOC"]], ["B-PER", "I-PER", "O", "B-LOC", "I-LOC"]
SPANS = [dict(zip(("start", "end", "label"), triple, strict=True)) for triple in TRIPLES]
VALUES = [{"start": start, "end": end, "text": TEXT[start:end], "labels": [label]} for start, end, label in TRIPLES]
FILES = {
    "ours.jsonl": {"text": TEXT, "label": SPANS},
    "ours.csv": pd.DataFrame({"text": [TEXT], "spans": [SPANS]}).to_csv(),
    "spacy.json": [[TEXT, {"entities": TRIPLES}]],
    "spacy.jsonl": [TEXT, {"entities": TRIPLES}],
    "doccano.jsonl": {"id": 1, "text": TEXT, "label": TRIPLES, "Comments": []},
    "doccano_relations.jsonl": {
        "id": 1,
        "text": TEXT,
        "entities": [{"id": 1, "start_offset": a, "end_offset": b, "label": y} for a, b, y in TRIPLES],
        "relations": [],
        "Comments": [],
    },
    "prodigy.jsonl": {
        "text": TEXT,
        "tokens": [{"text": "Ana"}],
        "spans": [span | {"token_start": 0} for span in SPANS],
        "answer": "accept",
    },
    "studio.json": [
        {
            "id": 1,
            "data": {"text": TEXT},
            "annotations": [{"result": [{"from_name": "ner", "value": v} for v in VALUES]}],
        }
    ],
    "studio_min.json": [{"id": 1, "text": TEXT, "ner": VALUES, "annotator": 1, "annotation_id": 1}],
    "iob2.conll": "-DOCSTART- -X- O\n\n"
    + "".join(f"{token} NN {tag}\n" for token, tag in zip(TOKENS, TAGS, strict=True)),
    "iob1.txt": "".join(f"{token}\t{tag.replace('B-', 'I-')}\r\n" for token, tag in zip(TOKENS, TAGS, strict=True)),
    "bmes.txt": "".join(f"{token} {tag.replace('I-', 'E-')}\n" for token, tag in zip(TOKENS, TAGS, strict=True)),
    "spaced.tsv": "Ana Ruiz\tB-PER\nleft\tO\nNew York\tS-LOC\n",
    "spaced.conll": "Ana Ruiz NNP B-PER\nleft VBD O\nNew NNP B-LOC\nYork NNP I-LOC\n",
    "floats.jsonl": {"text": TEXT, "label": [[0.0, 8.0, "PER"], ["14", "22", "LOC"]]},
    "inclusive.jsonl": {"text": TEXT, "label": [[start, end - 1, label] for start, end, label in TRIPLES]},
    "argilla.jsonl": {
        "id": 1,
        "text": TEXT,
        "ner.responses": [SPANS, []],
        "ner.responses.status": ["submitted", "draft"],
    },
    "tokens.jsonl": {"tokens": TOKENS, "ner_tags": ["B-PER", "E-PER", "O", "B-LOC", "L-LOC"]},
}


def examples_in(path):
    _, rows = span_rows(read_labelled(path, ["text"]), None, None)
    return [[text["text"]] for text in rows.texts], rows.labels


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_spans(name, tmp_path):
    (tmp_path / name).write_text(FILES[name] if isinstance(FILES[name], str) else json.dumps(FILES[name]))
    assert examples_in(tmp_path / name) == ([[TEXT]], [SPANS])


def test_the_middle_of_a_span_in_bmes(tmp_path):
    (tmp_path / "a.txt").write_text("去 O\n哈 B-city\n尔 M-city\n滨 E-city\n")
    assert examples_in(tmp_path / "a.txt")[1] == [[{"start": 2, "end": 7, "label": "city"}]]


@pytest.mark.parametrize("quoted", [False, True])
@pytest.mark.parametrize(
    ("line_end", "counted", "inclusive"), [("\r\n", "\n", 0), ("\r\n", "\n", 1), ("\n", "\r\n", 0), ("\n", "\n", 1)]
)
def test_offsets_that_count_line_ends_or_their_own_end_otherwise(line_end, counted, inclusive, quoted):
    texts, labels = [], []
    for lines in range(4):
        text = "Hello, \n" * lines + "5% off room 11 B tonight"
        starts = {part: text.replace("\n", counted).index(part) for part in ("5%", "11 B", "tonight")}
        texts.append(text.replace("\n", line_end))
        spans = (
            {"start": at, "end": at + len(part) - inclusive, "label": "x", "text": part if quoted else None}
            for part, at in starts.items()
        )
        labels.append(list(spans))
    with nullcontext() if quoted else pytest.warns(UserWarning, match="taking the offsets to"):
        task = Task.parse(texts, labels)
    for text, spans in zip(texts, task.spans, strict=True):
        assert [text[start:end] for start, end, _ in spans] == ["5%", "11 B", "tonight"]


def test_where_both_readings_of_the_ends_fit_the_cause_is_named():
    with pytest.warns(UserWarning, match="stops before a sign, as in '5%'"):
        task = Task.parse([f"{n}% off" for n in (5, 6, 7)], [[(0, 1, "rate")]] * 3)
    assert task.spans[0] == ((0, 1, 0),)


def test_spans_within_words_are_found_in_new_compounds():
    pairs = list(product(["Leder", "Woll", "Stoff", "Samt"], ["jacke", "hose", "mantel", "tasche"]))
    texts = [f"Ich suche eine {first}{second}." for first, second in pairs]
    spans = [[(15, cut := 15 + len(first), "material"), (cut, cut + len(second), "item")] for first, second in pairs]
    (found,) = wrap(aggregator="auto").fit(texts[1:], spans[1:]).extract(["Ich brauche eine Lederjacke."])
    assert [(span["text"], span["label"]) for span in found] == [("Leder", "material"), ("jacke", "item")]
    assert words("Gen\u00adeva") == [(0, 7)]


def test_a_folder_of_documents_gives_a_row_for_each_span(model_folder, tmp_path):
    pd.DataFrame(zip(*tagged(12), strict=True), columns=["text", "label"]).to_json(
        tmp_path / "a.jsonl", orient="records", lines=True
    )
    documents = {
        "a.txt": "Fly to Bern for $5.25 now\r\n\r\nRide to Rome for $7.15 now",
        "sub/b.txt": "We go to Oslo for $9.35 now",
    }
    (tmp_path / "docs/sub").mkdir(parents=True)
    for name, text in documents.items():
        (tmp_path / "docs" / name).write_bytes(text.encode())
    flags = [f"--model={model_folder}", f"--examples={tmp_path}/a.jsonl", f"--input={tmp_path}/docs"]
    assert main(["extract", *flags, f"--output={tmp_path}/out.xlsx"]) == 0
    found = pd.read_excel(tmp_path / "out.xlsx")
    assert list(found) == ["document", "text", "label", "start", "end", "score"]
    assert found[found.label == "price"].text.tolist() == ["$5.25", "$7.15", "$9.35"]
    assert [documents[row.document][row.start : row.end] for row in found.itertuples()] == found.text.tolist()


def test_a_saved_tagger_loads_without_solving_anything(model_folder, tmp_path, monkeypatch):
    model, queries = AutoBatchICL.from_pretrained(model_folder).fit(*tagged(12)), tagged(3, 50)[0]
    model.save_pretrained(tmp_path)
    monkeypatch.delattr("batchicl.aggregators.tagger.probes.fit_folds")
    assert AutoBatchICL.from_pretrained(tmp_path).extract(queries) == model.extract(queries)


def test_numbered_tags_need_their_names(tmp_path):
    names = sorted(TAGS)
    data = datasets.Dataset.from_dict({"tokens": [TOKENS], "ner_tags": [list(map(names.index, TAGS))]})
    data.to_json(tmp_path / "a.jsonl")
    data.cast_column("ner_tags", datasets.List(datasets.ClassLabel(names=names))).to_parquet(tmp_path / "a.parquet")
    assert examples_in(tmp_path / "a.parquet") == ([[TEXT]], [SPANS])
    with pytest.raises(ValueError, match=r"Line 1 of .* needs a tag such as O"):
        examples_in(tmp_path / "a.jsonl")


def test_python_the_command_and_the_server_agree(model_folder, tmp_path, capsys):
    texts, spans = tagged(12)
    queries = [" Fly to Bern\r\nfor $5.25 now", "<b>Ride to Rome"]
    pd.DataFrame({"text": texts, "label": spans}).to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    pd.DataFrame({"text": queries}).to_csv(tmp_path / "in.csv", index=False)
    flags = [
        f"--model={model_folder}",
        "--dtype=float32",
        f"--examples={tmp_path}/a.jsonl",
        f"--input={tmp_path}/in.csv",
    ]
    for suffix in ("jsonl", "parquet", "html"):
        assert main(["extract", *flags, f"--output={tmp_path}/out.{suffix}"]) == 0

    expected = (model := wrap(aggregator="auto").fit(texts, spans)).extract(queries)
    client = TestClient(application(OutputColumns(model, OutputOptions()), 9, None))
    assert [row["spans"] for row in client.post("/extract", json={"texts": queries}).json()["answers"]] == expected
    assert [json.loads(line)["spans"] for line in (tmp_path / "out.jsonl").read_text().splitlines()] == expected
    assert list(map(list, pd.read_parquet(tmp_path / "out.parquet").spans)) == expected
    page = (tmp_path / "out.html").read_text()
    assert ">Bern<" in page and "&lt;b&gt;" in page and "<b>" not in page
    assert main(["predict", *flags]) == 2 and "Use batchicl extract" in capsys.readouterr().err


def test_a_bad_span_is_named_by_its_line(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "Hi", "label": []}\n{"text": "Hi", "label": [[0, 9, "x"]]}')
    with pytest.raises(ValueError, match=r"line 2 of .*a.jsonl, the span from 0 to 9"):
        examples_in(tmp_path / "a.jsonl")
