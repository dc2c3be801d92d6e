"""`batchicl extract`, and the files that it reads."""

import json

import datasets
import pandas as pd
import pytest
from fastapi.testclient import TestClient
from tiny import tagged, wrap

from batchicl.auto import predictor_of
from batchicl.cli import main
from batchicl.cli.output import OutputColumns, OutputOptions
from batchicl.cli.serving.app import application
from batchicl.data.reading import read_labelled
from batchicl.data.spans import span_rows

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
    "tokens.jsonl": {"tokens": TOKENS, "ner_tags": ["B-PER", "E-PER", "O", "B-LOC", "L-LOC"]},
}


def examples_in(path):
    return span_rows(read_labelled(path, ["text"]), None, None)[1][:2]


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_spans(name, tmp_path):
    (tmp_path / name).write_text(FILES[name] if isinstance(FILES[name], str) else json.dumps(FILES[name]))
    assert examples_in(tmp_path / name) == ([[TEXT]], [SPANS])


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
    client = TestClient(application(OutputColumns(predictor_of(model), OutputOptions()), 9, None))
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
