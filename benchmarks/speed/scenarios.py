"""Scenarios that time each aggregator beside the stock way to get the same answers."""

import json
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import stock
import torch
from peft import LoraConfig, get_peft_model
from timing import Bench

from batchicl import AutoBatchICL
from batchicl.aggregators import MeanAggregator, ReaderAggregator
from batchicl.aggregators.reader.mixture import ENOUGH_TEXTS
from batchicl.data.rows import Rows
from batchicl.data.tasks import TaskData
from batchicl.lm_predictor import run_fit
from batchicl.protocol import Query
from batchicl.task.task import Task
from batchicl.wrappers.text.tokenizer import common_prefix

# Generation is cut at this many tokens, to bound the time of the authors' uncached way. It is a rough choice.
NEW_TOKENS = 32
# Generation patches the block at this share of the depth, towards which the mean aggregator's own choice is pulled.
USUAL_DEPTH = 0.8


def reader(name: str, bench: Bench) -> None:
    """Time the reader against a stock zero-shot pass on the named task, in bulk and one query at a time."""
    task, examples, queries = start(bench, name, "the reader", 32)
    _, parallel = fitted(bench, "reader", "reader", task, examples)
    _, alone = fitted(bench, "reader, zero_shot", ReaderAggregator.from_pretrained(context="zero_shot"), task, examples)
    zero_shot = stock.prompting(parallel, _prompt(parallel, 0), queries, True)
    methods = {
        "stock zero-shot": (zero_shot, queries),
        "stock, no instruction": (stock.prompting(parallel, lambda text: text["text"], queries, False), queries),
        "reader": (parallel.predict, queries),
        "reader, zero_shot": (alone.predict, queries),
        "stock, one query a call": (lambda texts: [zero_shot([text]) for text in texts], _part(queries, 4)),
        "reader, one query a call": (lambda texts: [parallel.predict([text]) for text in texts], _part(queries, 4)),
    }
    if bench.encoder:
        methods["sentence encoder"] = (lambda texts: bench.encoder.encode([text["text"] for text in texts]), queries)
    seconds, _ = bench.race(methods)
    for ours in [name for name in ("reader", "reader, zero_shot", "sentence encoder") if name in seconds]:
        ratio(seconds, ours, "stock zero-shot")
    ratio(seconds, "reader", "stock, no instruction")
    ratio(seconds, "reader, one query a call", "stock, one query a call")
    rate = bench.product_rate()
    useful = _operations(parallel, queries) / seconds["reader"]
    print(f"  => useful arithmetic: {useful / 1e9:.0f} of {rate / 1e9:.0f} GFLOP/s, {useful / rate:.0%}")


def prompting(bench: Bench) -> None:
    """Time the reader against a prompt that holds all the examples, with and without a cache."""
    task, examples, queries = start(bench, "sst2", "all examples in one prompt", 32)
    _, model = fitted(bench, "reader", "reader", task, examples)
    prompt = _prompt(model, len(examples))
    _, cached = bench.once("fit, cached prompt", lambda: stock.prompting(model, prompt, queries, True))
    uncached = stock.prompting(model, prompt, queries, False), _part(queries, 32)
    seconds, _ = bench.race({"reader": (model.predict, queries), "cached": (cached, queries), "uncached": uncached})
    for theirs in ("cached", "uncached"):
        ratio(seconds, theirs, "reader")


def many_classes(bench: Bench) -> None:
    """Time the reader's fit on 77 classes, and its predictions against CAPPr's if that is installed."""
    task, examples, queries = start(bench, "banking77", "many classes", 385)
    fit_seconds, model = fitted(bench, "reader", "reader", task, examples)
    zero_shot = stock.prompting(model, _prompt(model, 0), queries, True)
    pass_seconds, _ = bench.once("stock zero-shot over the examples", lambda: zero_shot(examples.texts))
    print(f"  => fit / that pass: {fit_seconds / pass_seconds:.2f}")
    if not bench.cappr_python:
        bench.race({"reader": (model.predict, queries)})
        return
    # CAPPr copies its prefix for every label, so it gets only as many examples as the reader shows to the LM.
    prompter = model._predictor.lm.prompter
    prompts = [prompter.text(tuple(model.state_.featuriser.shown), tuple(text.values())) for text in queries]
    prefix = "".join(common_prefix(prompts)).rpartition(" ")[0]
    command = [bench.cappr_python, Path(__file__).with_name("cappr_peer.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:

        def ask(message):
            print(json.dumps(message), file=peer.stdin, flush=True)
            return json.loads(peer.stdout.readline())

        ask([model.lm.name_or_path, str(model.lm.dtype), str(model.lm.device), prefix, prompter.task.wordings])
        rests = [prompt[len(prefix) + 1 :] for prompt in _part(prompts, 32)]
        seconds, _ = bench.race({"reader": (model.predict, queries), "CAPPr (memory not seen)": (ask, rests)})
    ratio(seconds, "CAPPr (memory not seen)", "reader")


def many_examples(bench: Bench) -> None:
    """Compare the reader's times to fit and to predict with 100 examples and with 1,000."""
    task, examples, queries = start(bench, "trec", "many examples", 1000)
    fits = {f"{n} examples": fitted(bench, f"{n} examples", "reader", task, examples.first(n)) for n in (100, 1000)}
    print(f"  => fit, 1000 / 100: {fits['1000 examples'][0] / fits['100 examples'][0]:.2f}")
    seconds, _ = bench.race({name: (model.predict, queries) for name, (_, model) in fits.items()})
    ratio(seconds, "1000 examples", "100 examples")


def unlabelled(bench: Bench) -> None:
    """Compare the reader's time to predict with and without unlabelled texts in its fit."""
    task, examples, queries = start(bench, "sst2", "unlabelled texts", 8)
    _, without = fitted(bench, "no texts", "reader", task, examples)
    texts = task.pool().texts[-max(4 * len(queries), 2 * ENOUGH_TEXTS) :]
    _, model = fitted(bench, "with texts", "reader", task, examples, unlabelled=texts, reading_time=np.inf)
    print(f"  it read {len(model.predictor_.examples.unlabelled)} texts")
    seconds, _ = bench.race({"without": (without.predict, queries), "with": (model.predict, queries)})
    ratio(seconds, "with", "without")


def mean(bench: Bench) -> None:
    """Time the mean aggregator against Batch-ICL as its authors run it, and compare their probabilities."""
    task, examples, queries = start(bench, "sst2", "mean", 16)
    _, model = fitted(bench, "mean", "mean", task, examples)
    queries = _part(queries, 4)
    authors = stock.Authors(model).predict_proba
    seconds, results = bench.race({"mean": (model.predict_proba, queries), "authors": (authors, queries)})
    _against_ceiling(seconds, model, queries, [1] * len(queries))
    print(f"  largest difference in a probability: {np.abs(results['mean'] - results['authors'].numpy()).max():.5f}")


def generate(bench: Bench) -> None:
    """Time generation with the mean aggregator against the authors' way, and compare their answers."""
    task, examples, queries = start(bench, "wmt_fr_en", "generation", 16)
    usual_layer = round(USUAL_DEPTH * bench.model.lm.config.num_hidden_layers) - 1
    aggregator = MeanAggregator(layer=usual_layer, every_step=False)  # the authors patch only the prompt
    _, model = fitted(bench, "mean", aggregator, task, examples)
    queries = _part(queries, 5)
    methods = {"mean": model.generate, "authors": stock.Authors(model).generate}
    seconds, results = bench.race({n: (partial(m, max_new_tokens=NEW_TOKENS), queries) for n, m in methods.items()})
    _against_ceiling(seconds, model, queries, list(map(len, results["authors"])))
    theirs = [
        model.tokenizer.decode(ids, skip_special_tokens=True).split("\n")[0].strip() for ids in results["authors"]
    ]
    print(f"  equal answers: {sum(a == b for a, b in zip(results['mean'], theirs, strict=True))} of {len(queries)}")


def training(bench: Bench) -> None:
    """Time a training step of the reader with LoRA against the same work without gradients."""
    task, examples, queries = start(bench, "sst2", "a training step of the reader with LoRA", 8)
    lm = get_peft_model(bench.model.lm, LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear"))
    engine = AutoBatchICL(lm, bench.model.tokenizer, progress=False).engine
    aggregator = ReaderAggregator.default()
    episode = Task.parse(examples.texts, examples.labels, task.spec)
    queries = queries[:8]
    optimizer = torch.optim.AdamW([*aggregator.parameters(), *(w for w in lm.parameters() if w.requires_grad)])
    targets = torch.tensor([episode.classes.index(y) for y in task.test.labels[: len(queries)]], device=lm.device)

    def forward(texts):
        return run_fit(engine, aggregator, episode).logits([Query(text) for text in episode.read_texts(texts)])

    @torch.enable_grad()
    def step(texts):
        torch.nn.functional.cross_entropy(forward(texts), targets).backward()
        optimizer.step()
        optimizer.zero_grad()

    seconds, _ = bench.race({"fit and predict": (forward, queries), "training step": (step, queries)})
    ratio(seconds, "training step", "fit and predict")
    lm.unload()


ALL = {"sst2": partial(reader, "sst2"), "agnews": partial(reader, "agnews")}
ALL |= {
    scenario.__name__: scenario
    for scenario in (prompting, many_classes, many_examples, unlabelled, mean, generate, training)
}


def start(bench: Bench, name: str, title: str, count: int) -> tuple[TaskData, Rows, list[dict]]:
    """Print a scenario's title, and return the named task, `count` of its examples and its queries."""
    print(f"\n{title}: {name}, {count} examples", flush=True)
    task = bench.task(name)
    groups = len(set(task.train.labels)) if task.kind.single_label else 1
    examples = task.draw(count // groups, 0)
    if len(examples) < count:  # the classes do not divide it, or some are small
        examples = task.draw(count, 0).first(count)
    return task, examples, task.test.first(bench.queries).texts


def _part(queries: list, share: int) -> list:
    """Return the first 1/`share` of the queries, for a method that is too slow to answer them all."""
    return queries[: max(1, len(queries) // share)]


def fitted(
    bench: Bench, title: str, aggregator, task: TaskData, examples: Rows, **options
) -> tuple[float, AutoBatchICL]:
    """Fit a model with this aggregator, and return the seconds that it took and the model."""
    model = bench.model.with_aggregator(aggregator)
    model.engine.new_route()  # the trial of the routes happens once for an LM, not at every fit
    return bench.once(
        f"fit, {title}", lambda: model.fit(examples.texts, examples.labels, **task.fit_options, **options)
    )


def _prompt(model: AutoBatchICL, examples: int):
    """Return a function that writes a text's prompt behind the first `examples` examples."""
    return lambda text: model._predictor.lm.prompter.text(tuple(range(examples)), tuple(text.values()))


def ratio(seconds: dict[str, float], one: str, other: str) -> None:
    """Print one method's time over another's."""
    print(f"  => {one} / {other}: {seconds[one] / seconds[other]:.2f}", flush=True)


def own_tokens(model: AutoBatchICL, queries: list[dict]) -> np.ndarray:
    """Count the tokens that each query adds to the cached instruction."""
    prompt = _prompt(model, 0)
    head_tokens = len(model._predictor.lm.prompter.head)
    return np.array([len(model.tokenizer.encode(prompt(text))) - head_tokens for text in queries])


def _operations(model: AutoBatchICL, queries: list[dict]) -> float:
    """Count a query's mean operations: the blocks' products, attention to what it may see, and one row of logits."""
    lm = model._predictor.lm
    config = model.lm.config
    head_tokens = len(lm.prompter.head)
    tokens = own_tokens(model, queries)
    example_tokens = sum(map(lm.example_length, model.state_.featuriser.shown))
    seen_tokens = head_tokens + example_tokens + tokens / 2
    # A multiplication and an addition count as two operations. Attention does both for keys and again for values.
    products = 2 * sum(weight.numel() for weight in model.lm.model.layers.parameters())
    attention = 4 * config.hidden_size * config.num_hidden_layers * seen_tokens
    logits = 2 * model.lm.lm_head.weight.numel()
    return float((tokens * (products + attention)).mean()) + logits


def _against_ceiling(seconds: dict[str, float], model: AutoBatchICL, queries: list[dict], steps: list[int]) -> None:
    """Print the speed-up beside its ceiling, which counts tokens times blocks and takes shared starts as free."""
    prompts = [model.prompts(query) for query in queries]
    one_shot = [model.tokenizer(prompt["one_shot"]).input_ids for prompt in prompts]
    zero_shot = model.tokenizer([prompt["zero_shot"] for prompt in prompts]).input_ids
    shared = len(model._predictor.lm.prompter.shared(()))
    depth_read = (model.state_.layer + 1) / model.lm.config.num_hidden_layers
    theirs = ours = 0.0
    for wholes, alone, count in zip(one_shot, zero_shot, steps, strict=True):
        theirs += sum(map(len, wholes)) + sum(len(alone) + step for step in range(count))
        ours += (len(alone) - shared) * (len(wholes) * depth_read + 1) + count - 1
    speed_up = seconds["authors"] / seconds["mean"]
    print(f"  => speed-up: {speed_up:.2f}, which is {speed_up * ours / theirs:.0%} of the ceiling {theirs / ours:.2f}")
