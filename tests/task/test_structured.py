"""Answers that are JSON objects. A random LM would never write one by itself."""

import json
import sys
from contextlib import nullcontext
from datetime import datetime
from typing import Literal

import pandas as pd
import pydantic
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import QUERIES, TEXTS, VOCABULARY, tiny_tokenizer, wrap

from batchicl import AutoBatchICL
from batchicl.aggregators import Aggregator
from batchicl.app.cli.main import main
from batchicl.data.columns import example_columns
from batchicl.data.labelled import answered_rows
from batchicl.data.reading import read_table
from batchicl.studies.cells import RunResult, measures
from batchicl.task import structured


class Place(pydantic.BaseModel):
    floor: int = pydantic.Field(ge=0, le=9)
    lift: bool


class Ticket(pydantic.BaseModel):
    team: Literal["billing", 'say "é"']
    place: Place | None


class Event(pydantic.BaseModel):
    at: datetime


class Recites(Aggregator):
    """This aggregator's likeliest token is always the query's next, so only the grammar can change an answer."""

    def fit(self, lm, examples):
        return None

    def forward(self, lm, state, queries):
        tokens = [tiny_tokenizer().encode(query.fields[0] + "}" * 99)[len(query.generated)] for query in queries]
        return torch.nn.functional.one_hot(torch.tensor(tokens), VOCABULARY).float()


CHAT = "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}<|turn|>assistant\n"
TICKETS = [{"place": {"lift": True, "floor": 1}, "team": "billing"}, {"team": 'say "é"', "place": None}]
FLAGS = [{"late": True, "paid": None}, {"paid": False, "late": False, "more": {"a": True}}, {"late": False}]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-99, 99) | st.floats(-9, 9) | st.text('ab"\\\né', max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=5,
)


@pytest.mark.parametrize(("aggregator", "chat"), [("auto", None), ("mean", None), ("auto", CHAT)], ids=["a", "m", "c"])
def test_every_answer_fits_a_given_schema(aggregator, chat):
    model = wrap(aggregator=aggregator, tokenizer=tiny_tokenizer(chat_template=chat))
    answers = model.fit(TEXTS[:2], [Ticket(**TICKETS[0]), TICKETS[1]], schema=Ticket).generate(QUERIES, 90)
    assert [Ticket.model_validate(answer, strict=False).model_dump() for answer in answers] == answers
    assert '{"team": "billing", "place": {"floor": 1, "lift": true}}' in model.prompts("Hi")["one_shot"][0]


def test_an_inferred_schema_ignores_order_is_saved_and_grows(model_folder, tmp_path):
    model = AutoBatchICL.from_pretrained(model_folder, dtype="float32").fit(TEXTS[:3], FLAGS, kind="generation")
    answers = model.generate(QUERIES)
    assert all(isinstance(own["late"], bool | None) and own.keys() <= {"late", "paid", "more"} for own in answers)
    assert model.fit(TEXTS[2::-1], FLAGS[::-1]).generate(QUERIES) == answers
    model.save_pretrained(tmp_path)
    assert AutoBatchICL.from_pretrained(tmp_path).generate(QUERIES) == answers
    assert "new" in model.add_examples(["x"], [{"new": True}])._predictor.task.schema["properties"]


@given(st.lists(st.dictionaries(st.sampled_from("abc"), VALUES), min_size=1, max_size=4))
def test_the_examples_fit_what_is_inferred_from_them(objects):
    schema = structured.infer_schema(objects)
    assert json.dumps(schema) == json.dumps(structured.infer_schema(objects[::-1]))
    assert structured.resolve_schema(objects, schema) == schema
    assert [json.loads(structured.serialise(value, schema)) for value in objects] == objects


def test_a_number_may_have_decimals_and_any_field_may_be_null_or_filled():
    model = wrap(aggregator=Recites()).fit(TEXTS[:2], [{"price": 3, "note": None}, {"price": 12, "note": None}])
    wanted = [{"price": 19.99, "note": "a"}, {"price": None, "note": None}, {"price": 0.75, "note": 2}]
    assert model.generate(list(map(json.dumps, wanted))) == wanted


def test_an_answer_goes_on_until_it_ends():
    wanted = {"people": [f"p{n}" for n in range(20)]}
    assert wrap(aggregator=Recites()).fit(["a"], [{"people": ["a"]}]).generate([json.dumps(wanted)]) == [wanted]


def test_an_answer_that_breaks_the_schema_or_json_is_none_with_the_reason(monkeypatch):
    model = wrap(aggregator=Recites()).fit(["a"], [{"v": 1}])
    with pytest.warns(UserWarning, match="a number that JSON cannot hold"):
        assert model.generate(['{"v": 5e999}', '{"v": 5e3}']) == [None, {"v": 5000}]
    monkeypatch.setitem(
        model._predictor.task.schema["properties"]["v"], "maximum", 9
    )  # as if the grammar had let it pass
    with pytest.warns(UserWarning, match=r"does not fit the schema, at \$.v: 10 is greater"):
        assert model.generate(['{"v": 10}']) == [None]


def test_an_answer_that_runs_out_of_tokens_is_none():
    with pytest.warns(UserWarning, match="2 of 2 answers ran out"):
        assert wrap(aggregator="auto").fit(TEXTS[:3], FLAGS).generate(QUERIES[:2], 3) == [None, None]


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (TICKETS, {"schema": {"type": "object", "properties": {"a": {"uniqueItems": True}}}}, "not supported.*unique"),
        (TICKETS, {"schema": {"$ref": "other.json"}}, "not supported"),
        (TICKETS, {"schema": "Ticket"}, "schema must be"),
        ([TICKETS[0], {"team": "sales", "place": None}], {"schema": Ticket}, r"labels\[1\] does not fit"),
        ([{"a": 1}, "text"], {}, r"labels\[1\] must be a dict"),
        ([{"a": 1}, {"a": float("nan")}], {}, r"labels\[1\] is not JSON data"),
        ([{"a": 1}] * 2, {"schema": {"properties": {"a": {"enum": [1, 2**53 + 1]}}}}, "740993 would be rounded"),
        ([{"a": 1}] * 2, {"schema": {"properties": {"a": {"$ref": "#/properties/a"}}}}, "leads only to itself"),
        (
            [{"at": "2024-01-05T10:00:00Z"}, {"at": "2024-01-05T10:00:00"}],
            {"schema": Event},
            r"write labels\[1\].*zone",
        ),
        ([{f"{side}{n}": 1 for n in range(300)} for side in "ab"], {}, "not supported"),
        (["a", "b"], {"kind": "classification", "schema": Ticket}, "is for kind='generation'"),
    ],
)
def test_what_cannot_be_enforced_is_refused_before_any_pass(lm, monkeypatch, labels, options, message):
    monkeypatch.setattr(lm, "forward", None)
    with pytest.raises(ValueError, match=message):
        wrap(lm, "auto").fit(TEXTS[:2], labels, **options)


def test_without_the_extra_the_error_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(ValueError, match=r"batchicl\[json\]"):
        wrap(aggregator="auto").fit(TEXTS[:3], FLAGS)


def test_fields_are_scored_whatever_their_order():
    truth, given = ['{"a": 1, "b": 2}'] * 3, ['{"b":2,"a":1}', '{"a": 1, "c": 2}', '{"a": 1']
    found = measures(RunResult("", "", 0, 0, [], truth, given, 0, 0))
    assert [found[name] for name in ("exact_match", "field_f1", "valid")] == pytest.approx([100 / 3, 60, 200 / 3])


@pytest.mark.parametrize("form", ["objects.jsonl", "text.csv"])
@pytest.mark.slow
def test_the_command_gives_what_python_gives(model_folder, tmp_path, monkeypatch, capsys, form):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"text": TEXTS[:3], "answer": FLAGS}).to_json("objects.jsonl", orient="records", lines=True)
    pd.DataFrame({"Text": TEXTS[:3], "Answer": map(json.dumps, FLAGS)}).to_csv("text.csv", index=False, sep=";")
    pd.DataFrame({"id": range(4), "text": QUERIES}).to_csv("new.csv", index=False)
    flags = ["--model", str(model_folder), "--dtype=float32", "--examples", form, "--input=new.csv"]
    assert main(["generate", *flags, "--output=out.jsonl", "--field-columns", "--confidence"]) == 0
    rows = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    model = AutoBatchICL.from_pretrained(model_folder, dtype="float32").fit(TEXTS[:3], FLAGS)
    answers, confidence = model.generate(QUERIES, return_confidence=True)
    assert [row["answer"] for row in rows] == [*answers[:2], None, answers[3]]
    assert rows[0]["late"] == answers[0]["late"] and rows[0]["confidence"] == pytest.approx(confidence[0], rel=1e-2)
    assert main(["generate", *flags, "--output=cut.parquet", "--field-columns", "--max-new-tokens=2"]) == 0
    assert "3 of them ran out of tokens" in capsys.readouterr().err
    assert not pd.read_parquet("cut.parquet").finished.any()
    model.save_pretrained("saved")
    assert main(["predict", "--model=saved", "--input=new.csv"]) == 2
    assert "Use batchicl generate" in capsys.readouterr().err
    assert main(["generate", "--model=saved", "--input=new.csv", "--output=saved.csv"]) == 0
    assert json.loads(pd.read_csv("saved.csv").answer[0]) == answers[0]


def test_a_loose_schema_still_gives_objects_and_takes_any_valid_example():
    schema = {"properties": {"properties": {"type": "integer", "minimum": 0, "maximum": 9}}, "required": ["properties"]}
    answers = wrap(aggregator="auto").fit(TEXTS[:1], [{"properties": 3.0}], schema=schema).generate(QUERIES)
    assert all(own.keys() == {"properties"} and 0 <= own["properties"] <= 9 for own in answers)


@pytest.mark.parametrize(
    ("content", "names", "expected"),
    [
        ("id,input,output\n1,hot,b\n2,wet,d", None, ["b", "d"]),
        ("text,translation,lang\na,b,fr\nc,d,fr", None, ["b", "d"]),
        ("text,french,lang\na,b,fr\nc,d,fr", None, "no obvious column of answers"),
        ("text,answer\na,{'x': True}\nb,{}", None, ['{"x": true}', "{}"]),
        (
            "text,n,ok,code\na,2,TRUE,007\nb,,false,8",
            ["n", "ok", "code"],
            ['{"n": 2, "ok": true, "code": "007"}', '{"ok": false, "code": "8"}'],
        ),
        ('{"text": "a", "label": {"x": 1}}\n{"text": "b", "label": null}', None, ['{"x": 1}']),
    ],
)
def test_answers_are_read_as_people_save_them(tmp_path, content, names, expected):
    path = tmp_path / ("a.jsonl" if content[0] == "{" else "a.csv")
    path.write_text(content)
    table = read_table(str(path), ["text", "input"])
    with pytest.raises(ValueError, match=expected) if isinstance(expected, str) else nullcontext():
        assert answered_rows(table, *example_columns(table, [], None, names, free_answers=True)[1:]).labels == expected
