"""A real server and a real client, on loopback."""

import asyncio
import http.client
import json
import signal
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from fastapi.testclient import TestClient
from serving import TOKEN, serving
from tfidf import TfidfPredictor
from tiny import coded

from batchicl import AutoBatchICL
from batchicl.app.answering.columns import Answer, Column, OutputColumns, OutputOptions
from batchicl.app.cli.main import main
from batchicl.app.serving.batcher import Batcher, QueueFullError
from batchicl.app.serving.routes import MAX_BYTES, application
from batchicl.prediction.model import Model

TEXTS, LABELS = coded(9)
QUERIES = coded(24, start=100)[0]


@pytest.mark.slow
def test_it_answers_as_the_model_does_refuses_the_rest_and_finishes_on_sigterm(model_folder, tmp_path):
    model = AutoBatchICL.from_pretrained(model_folder, dtype="float32").fit(TEXTS, LABELS)
    model.save_pretrained(tmp_path)
    bad = [b"{", b"\xff", {"text": "a"}, {"texts": "secret"}, {"texts": [None]}, {"texts": [{"other": "secret"}]}]
    with serving(tmp_path, "--queue=600") as (server, ask), ThreadPoolExecutor(16) as pool:
        bodies = [*bad, *({"texts": [f" {text}\r\n"]} for text in QUERIES)]
        statuses, replies = zip(*pool.map(lambda body: ask("/predict", body), bodies), strict=True)
        assert statuses == (422,) * len(bad) + (200,) * len(QUERIES)
        answers = [reply["answers"][0] for reply in replies[len(bad) :]]
        assert [own["prediction"] for own in answers] == model.predict(QUERIES).tolist()
        confidence = model.predict_proba(QUERIES).max(1) * model.in_scope(QUERIES)
        assert [own["confidence"] for own in answers] == pytest.approx(confidence, abs=2e-4)
        assert ask("/predict", {"texts": [""]})[1] == {"answers": [{"prediction": None, "confidence": None}]}
        assert ask("/predict", {"texts": []}) == (200, {"answers": []})
        assert [ask("/predict", {"texts": ["a"]}, own)[0] for own in ({}, {"Authorization": "Bearer é"})] == [401] * 2
        assert ask("/predict", {"texts": ["a"] * 601})[0] == 413
        assert ask("/predict", b"", TOKEN | {"Content-Length": str(MAX_BYTES + 1)})[0] == 413
        assert "/predict" in ask("/openapi.json")[1]["paths"]

        health = ask("/health", headers={})[1]
        assert (health["model"], health["classes"]) == (tmp_path.name, list(model.classes_))
        assert ask("/predict", b'\xef\xbb\xbf{"texts": ["a"]}')[0] == 200
        with closing(http.client.HTTPConnection(server.address)) as leaver:
            leaver.request("POST", "/predict", json.dumps({"texts": [f"{n} " * 900 for n in range(600)]}), TOKEN)
            while not ask("/health")[1]["waiting"]:
                time.sleep(0.005)
        while (waiting := ask("/health")[1]["waiting"]) > 550:
            time.sleep(0.005)
        assert waiting == 0  # dropped all at once, and not worked off

        long = pool.submit(ask, "/predict", {"texts": [f"secret {n} " * 30 for n in range(600)]})
        while not (ask("/health", headers={})[1]["waiting"] or long.done()):
            time.sleep(0.005)
        assert ask("/predict", {"texts": ["a"] * 600})[0] == 503
        server.send_signal(signal.SIGTERM)
        assert len(long.result()[1]["answers"]) == 600
        assert "secret" not in server.communicate(timeout=60)[1]


@pytest.mark.slow
def test_it_generates(model_folder, tmp_path):
    model = AutoBatchICL.from_pretrained(model_folder, dtype="float32").fit(TEXTS[:2], [{"a": True}, {"a": False}])
    model.save_pretrained(tmp_path)
    with serving(tmp_path) as (_, ask):
        expected = [{"answer": own, "finished": True} for own in model.generate(QUERIES[:2])]
        assert ask("/generate", {"texts": QUERIES[:2]}) == (200, {"answers": expected})
        assert ask("/predict", {"texts": ["a"]})[0] == 404


def test_requests_share_a_batch_and_one_that_fails_spoils_no_other():
    sizes = []

    def answerer(rows):
        sizes.append(len(rows))
        return [Answer([1 / len(text)]) for (text,) in rows]

    async def ask():
        batcher = Batcher(answerer, 4)
        requests = [[("a",)], [("",)], [("ab",), ("abcd",)], [("full",)]]
        return await asyncio.gather(*map(batcher, requests), return_exceptions=True), batcher.waiting

    answerer.columns = [Column("x", None, [])]
    (first, failed, third, refused), waiting = asyncio.run(ask())
    assert (first, third, sizes, waiting) == ([{"x": 1}], [{"x": 0.5}, {"x": 0.25}], [4, 1, 1, 2], 0)
    assert isinstance(failed, RuntimeError) and isinstance(refused, QueueFullError)


def test_a_model_without_examples_is_refused(model_folder, capsys):
    assert main(["serve", "--model", str(model_folder)]) == 2
    assert "holds none" in capsys.readouterr().err


def test_a_short_request_waits_for_one_batch_and_a_long_one_is_not_starved():
    batches = []

    def answerer(rows):
        batches.append([text[0] for (text,) in rows])
        return [Answer([text[0]]) for (text,) in rows]

    async def ask():
        batcher = Batcher(answerer, 100)
        long = [asyncio.create_task(batcher([(letter * 20_000,)] * 2)) for letter in "AB"]
        while not batches:
            await asyncio.sleep(0)
        while not all(task.done() for task in long):
            await asyncio.gather(batcher([("s",)]), asyncio.sleep(0))
        return [task.result() for task in long]

    answerer.columns = [Column("x", None, [])]
    assert asyncio.run(ask()) == [[{"x": "A"}] * 2, [{"x": "B"}] * 2]
    assert batches[:2] == [["A"], ["s"]]


@pytest.mark.parametrize(
    ("item", "wrap", "status"),
    [
        ("1", "[{}]", 413),
        ("1", "[[{}]]", 422),
        ("{}", "[[{}]]", 413),
        ('"ab"', "[[{}]]", 422),
        ("1.5", '[{{"a": [{}]}}]', 422),
    ],
)
@pytest.mark.slow
def test_a_large_body_of_the_wrong_type_is_refused_in_little_memory(item, wrap, status):
    body = '{"texts": ' + wrap.format(",".join([item] * ((MAX_BYTES - 99) // (len(item) + 1)))) + "}"
    with TestClient(application(OutputColumns(Model(TfidfPredictor()), OutputOptions()), 4096, None)) as client:
        tracemalloc.start()
        reply = client.post("/predict", content=body)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert (reply.status_code, len(reply.text) < 500, peak < 100e6) == (status, True, True)


def test_the_version_changes_with_the_examples_and_not_with_their_order():
    def version(texts, labels):
        output = OutputColumns(Model(TfidfPredictor(texts, labels)), OutputOptions())
        return TestClient(application(output, 1, None)).get("/health").json()["version"]

    assert version(TEXTS, LABELS) == version(TEXTS[::-1], LABELS[::-1]) != version(TEXTS[1:], LABELS[1:])


def test_it_does_not_serve_other_machines_without_a_token_unless_told(model_folder, capsys, monkeypatch):
    monkeypatch.delenv("BATCHICL_TOKEN", raising=False)
    for flags, message in (([], "BATCHICL_TOKEN, or else pass --open"), (["--open"], "holds none")):
        assert main(["serve", "--model", str(model_folder), "--host", "0.0.0.0", *flags]) == 2  # before it binds
        assert message in capsys.readouterr().err
