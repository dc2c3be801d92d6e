"""What an application sees: loading, corrections, large fits and the server. These load models by name."""

import http.client
import itertools
import json
import statistics
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import synthetic
import torch
from scenarios import fitted, ratio, start
from timing import MEGABYTE, Bench
from transformers import AutoModelForCausalLM, AutoTokenizer

from batchicl import AutoBatchICL

# These sizes are rough choices that keep each scenario to minutes.
# This many clients call the server at once.
CLIENTS = 16
# This many examples are added to a fitted model, one at a time.
CORRECTIONS = 20
# The soak test sends this many requests, and reports after each of its stages.
REQUESTS = 10_000
STAGES = 5
# In that test, a client that leaves first sends this many texts, so that the server is still at work when it goes.
ABANDONED_TEXTS = 200


def loading(bench: Bench) -> None:
    """Time a saved model from loading to its first answer, against a bare LM."""
    task, examples, queries = start(bench, "banking77", "from loading to the first answer", 385)
    _, model = fitted(bench, "reader", "reader", task, examples)
    name = model.lm.name_or_path
    dtype = model.lm.dtype
    prompt = model.prompts(queries[0])["zero_shot"]

    with TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        print(f"  saved: {sum(path.stat().st_size for path in Path(folder).iterdir()) / MEGABYTE:.0f} MB")
        saved = (lambda texts: AutoBatchICL.from_pretrained(folder, progress=False).predict(texts), queries[:1])
        seconds, _ = bench.race({"bare LM": (lambda _: _bare(name, dtype, prompt), queries[:1]), "saved model": saved})
    ratio(seconds, "saved model", "bare LM")


def corrections(bench: Bench) -> None:
    """Time the adding of one example to a large fit, against that fit."""
    task, examples, _ = start(bench, "trec", "adding one example", 1000)
    seconds, model = fitted(bench, "reader", "reader", task, examples)
    new = task.test.first(CORRECTIONS)
    times = [
        bench.seconds(lambda at=at: model.add_examples([new.texts[at]], [new.labels[at]]))[0] for at in range(len(new))
    ]
    print(f"  => median / fit: {statistics.median(times) / seconds:.3f}; the longest: {max(times) / seconds:.2f}")


def large_fit(bench: Bench) -> None:
    """Compare fits of 500 and 5,000 examples with a tiny LM, which leaves only the reader's own work."""
    print("\na large fit, with a tiny LM")
    model = synthetic.model("tiny", "float32", torch.device("cpu"))
    rows = synthetic.task("trec", 5000).train
    model.fit(rows.texts[:12], rows.labels[:12])
    seconds = {
        str(n): bench.once(f"{n} examples", lambda n=n: model.fit(rows.texts[:n], rows.labels[:n]))[0]
        for n in (500, 5000)
    }
    ratio(seconds, "5000", "500")


def large_load(bench: Bench) -> None:
    """Time the loading of a save with 5,000 examples, against a bare LM.

    Fitting them on the real LM would take half an hour. What a save holds depends only on the LM's width, so a single
    random block of that width stands in for it.
    """
    print("\nloading 5,000 examples: a save for one random block of SmolLM2-360M's width, and the bare real LM")
    small = synthetic.model("wide", "float32", torch.device("cpu"))
    rows = synthetic.task("trec", 5000).train
    name = bench.model.lm.name_or_path
    dtype = bench.model.lm.dtype
    with TemporaryDirectory() as base, TemporaryDirectory() as folder:
        small.lm.save_pretrained(base)
        small.tokenizer.save_pretrained(base)
        model = AutoBatchICL.from_pretrained(base, progress=False)
        bench.once("fit", lambda: model.fit(rows.texts, rows.labels))
        model.save_pretrained(folder)
        methods = {"bare LM": lambda texts: _bare(name, dtype, texts[0]["text"])}
        methods["the save"] = lambda texts: AutoBatchICL.from_pretrained(folder, progress=False).predict(texts)
        seconds, _ = bench.race({title: (method, rows.texts[:1]) for title, method in methods.items()})
    print(f"  => both / bare LM: {1 + seconds['the save'] / seconds['bare LM']:.2f}")


def _bare(name: str, dtype: torch.dtype, prompt: str) -> torch.Tensor:
    """Load an LM with transformers alone, and predict one token."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    lm = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    return lm(**tokenizer(prompt, return_tensors="pt"), logits_to_keep=1).logits.argmax()


def server(bench: Bench) -> None:
    """Compare the server's throughput for single texts with that of one batched call of `predict`."""
    task, examples, _ = start(
        bench, "sst2", f"the server, with {CLIENTS} clients that each send one text at a time", 32
    )
    _, model = fitted(bench, "reader", "reader", task, examples)
    queries = task.test.first(3 * bench.queries).texts
    with _serving(model) as (_, ask):

        def served(texts):
            with ThreadPoolExecutor(CLIENTS) as pool:  # new clients, since the server closes idle connections
                return [reply["answers"][0]["prediction"] for _, reply in pool.map(ask, ([text] for text in texts))]

        seconds, answers = bench.race(
            {"predict": (_afresh(model.predict), queries), "server": (_afresh(served), queries)}
        )
    ratio(seconds, "predict", "server")
    print(f"  equal answers: {sum(answers['predict'] == answers['server'])} of {len(queries)}")


def _afresh(answer):
    """Wrap a function so that it numbers the texts anew in each call, since the server remembers its answers."""
    calls = itertools.count()

    def numbered(texts):
        call = next(calls)
        return answer([{"text": f"{text['text']} {call}"} for text in texts])

    return numbered


def soak(bench: Bench) -> None:
    """Send many requests to a server, some bad and some abandoned, and report its latency and memory as they go on."""
    print(f"\n{REQUESTS:,} requests with a tiny LM, a tenth bad, and one in a hundred left by its client")
    model = synthetic.model("tiny", "float32", torch.device("cpu"))
    task = synthetic.task("trec", REQUESTS)
    requests = [[text] if row % 10 else [None] for row, text in enumerate(task.train.texts)]
    with TemporaryDirectory() as folder:
        model.lm.save_pretrained(folder)
        model.tokenizer.save_pretrained(folder)
        model = AutoBatchICL.from_pretrained(folder, dtype="float32").fit(task.test.texts[:12], task.test.labels[:12])
        with _serving(model) as (process, ask), ThreadPoolExecutor(CLIENTS) as pool:

            def timed(row):
                leaves = row % 100 == 5
                texts = task.train.texts[:ABANDONED_TEXTS] if leaves else requests[row]
                began = time.perf_counter()
                status, _ = ask(texts, stay=not leaves)
                return status, 1000 * (time.perf_counter() - began)

            for at in range(0, REQUESTS, REQUESTS // STAGES):
                statuses, times = zip(*pool.map(timed, range(at, at + REQUESTS // STAGES)), strict=True)
                median, slow = np.percentile(np.array(times)[np.array(statuses) == 200], [50, 99])
                memory = psutil.Process(process.pid).memory_info().rss / MEGABYTE
                counts = f"{statuses.count(200)} answered, {statuses.count(422)} refused, {statuses.count(None)} left"
                print(f"  {counts}; median {median:.0f} ms, 99th percentile {slow:.0f} ms; {memory:.0f} MB")


@contextmanager
def _serving(model: AutoBatchICL):
    """Serve a model from a process of its own. Yield that process, and a function that sends it texts."""
    with TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        command = [sys.executable, "-m", "batchicl", "serve", "--model", folder, "--port=0", "--quiet"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            address = next(line for line in process.stderr if line.startswith("Serving")).split("//")[1].strip()

            local = threading.local()

            def ask(texts, stay=True):
                """Return the reply's status and body. A client keeps its connection, unless it leaves before that."""
                local.connection = getattr(local, "connection", None) or http.client.HTTPConnection(address)
                local.connection.request("POST", "/predict", json.dumps({"texts": texts}))
                if not stay:
                    local.connection.close()
                    return None, None
                response = local.connection.getresponse()
                return response.status, json.loads(response.read())

            try:
                yield process, ask
            finally:
                process.terminate()


ALL = {scenario.__name__: scenario for scenario in (loading, corrections, large_fit, large_load, server, soak)}
