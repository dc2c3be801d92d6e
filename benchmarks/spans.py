"""Exact-span F1 over the whole test file, beside a CRF and a fine-tuned MiniLM on the same examples.

python benchmarks/spans.py accuracy TASK_FOLDER... --examples 20 200
python benchmarks/spans.py peers TASK_FOLDER... --examples 20 200     # needs peers-requirements.txt
python benchmarks/spans.py documents TASK_FOLDER --rows 200
python benchmarks/spans.py speed TASK_FOLDER
"""

import argparse
import random
import re
import resource
import time
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from transformers import AutoModelForTokenClassification, AutoTokenizer, get_linear_schedule_with_warmup

from batchicl import AutoBatchICL
from batchicl.aggregators.tagger.examples import in_words
from batchicl.data.spans import tagged_spans
from batchicl.data.tasks import TaskData
from batchicl.prediction.metrics import calibration_error
from batchicl.task.span_forms import Span
from batchicl.task.span_words import words
from batchicl.utils.feature_cache import FeatureCache

MINILM, MINILM_STEPS = "sentence-transformers/all-MiniLM-L6-v2", 300


def texts_of(rows):
    return [text["text"] for text in rows.texts]


def as_set(rows):
    return {(row, span["start"], span["end"], span["label"]) for row, spans in enumerate(rows) for span in spans}


def f1(found, truth):
    found, truth = as_set(found), as_set(truth)
    return round(200 * len(found & truth) / (len(found) + len(truth)), 1)


def accuracy(task, draws, flags):
    model, cache, truth = (
        AutoBatchICL.from_pretrained(flags.model, progress=False),
        FeatureCache(),
        task.test.given_labels,
    )
    for name, examples in draws:
        predictor = model.fit(texts_of(examples), examples.given_labels).predictor_
        found = predictor.with_cache(cache).predict(texts_of(task.test)).spans
        right = as_set(truth)
        scores, hits = np.array(
            [
                (s["score"], (row, s["start"], s["end"], s["label"]) in right)
                for row, spans in enumerate(found)
                for s in spans
            ]
        ).T
        print(task.name, name, f1(found, truth), f"calibration error {calibration_error(scores, hits):.3f}", flush=True)


def tags_of(text, spans):
    tags = ["O"] * len(edges := words(text))
    for start, end, label in in_words(edges, [Span(**span) for span in spans]):
        tags[start:end] = [f"B-{label}", *[f"I-{label}"] * (end - start - 1)]
    return tags


def crf(examples, texts):
    from sklearn_crfsuite import CRF

    def features(text):
        tokens = ["", "", *(text[start:end] for start, end in words(text)), "", ""]
        shapes = [
            re.sub(
                r"(.)\1+",
                r"\1",
                "".join("X" if c.isupper() else "x" if c.isalpha() else "d" if c.isdigit() else c for c in token),
            )
            for token in tokens
        ]
        return [
            [f"{step}w{tokens[at + step].lower()}" for step in range(-2, 3)]
            + [f"{step}s{shapes[at + step]}" for step in range(-2, 3)]
            + [
                f"{size}a{tokens[at].lower()[:size] if size > 0 else tokens[at].lower()[size:]}"
                for size in (-4, -3, -2, 2, 3, 4)
            ]
            for at in range(2, len(tokens) - 2)
        ]

    model = CRF(c1=0.02, c2=0.02, max_iterations=100, all_possible_transitions=True)
    model.fit(list(map(features, texts_of(examples))), list(map(tags_of, texts_of(examples), examples.given_labels)))
    return [model.predict_single(features(text)) for text in texts]


@torch.enable_grad()
def minilm(examples, texts):
    rows = list(zip(texts_of(examples), map(tags_of, texts_of(examples), examples.given_labels), strict=True))
    names, tokenizer, chance = (
        sorted({tag for _, tags in rows for tag in tags}),
        AutoTokenizer.from_pretrained(MINILM),
        random.Random(0),
    )
    torch.manual_seed(0)
    model = AutoModelForTokenClassification.from_pretrained(MINILM, num_labels=len(names)).train()

    def logits(batch):
        split = [[text[start:end] for start, end in words(text)] for text in batch]
        encoded = tokenizer(split, is_split_into_words=True, padding=True, return_tensors="pt")
        output = model(**encoded).logits
        firsts = [
            [getattr(encoded.word_to_tokens(row, at), "start", 0) for at in range(len(each))]
            for row, each in enumerate(split)
        ]
        return [output[row, places] for row, places in enumerate(firsts)]

    groups = [
        {"params": model.base_model.parameters(), "lr": 2e-4},
        {"params": model.classifier.parameters(), "lr": 5e-3},
    ]
    optimiser = torch.optim.AdamW(groups, fused=True)
    schedule = get_linear_schedule_with_warmup(optimiser, MINILM_STEPS // 10, MINILM_STEPS)
    for _ in range(MINILM_STEPS):
        batch, tags = zip(*chance.sample(rows, 8), strict=True)
        targets = torch.tensor([names.index(tag) for row in tags for tag in row])
        torch.nn.functional.cross_entropy(torch.cat(logits(batch)), targets).backward()
        optimiser.step(), schedule.step(), optimiser.zero_grad()
    model.eval()
    with torch.no_grad():
        return [
            [names[best] for best in row.argmax(1)]
            for at in range(0, len(texts), 16)
            for row in logits(texts[at : at + 16])
        ]


def peers(task, draws, flags):
    texts = texts_of(task.test)
    for name, examples in draws:
        for peer in (crf, minilm):
            found = list(map(tagged_spans, map(words, texts), peer(examples, texts)))
            print(task.name, name, peer.__name__, f1(found, task.test.given_labels), flush=True)


def joined(rows):
    starts = accumulate((len(text) + 1 for text in texts_of(rows)), initial=0)
    spans = [
        s | {"start": s["start"] + at, "end": s["end"] + at}
        for at, row in zip(starts, rows.given_labels, strict=False)
        for s in row
    ]
    return " ".join(texts_of(rows)), spans


def documents(task, draws, flags):
    """Ten test sentences at a time, as one text."""
    model, test, (_, examples) = AutoBatchICL.from_pretrained(flags.model, progress=False), task.test, draws[-1]
    model.fit(texts_of(examples), examples.given_labels)
    texts, truth = zip(*(joined(test.take(range(at, at + 10))) for at in range(0, len(test) - 9, 10)), strict=True)
    print(
        task.name,
        "sentences",
        f1(model.extract(texts_of(test)), test.given_labels),
        "joined",
        f1(model.extract(texts), truth),
    )


def speed(task, draws, flags):
    model, (_, examples) = AutoBatchICL.from_pretrained(flags.model, progress=False), draws[0]
    model.fit(texts_of(examples), examples.given_labels)
    seconds = np.zeros(2)
    for text in texts_of(task.test)[:20]:
        began = time.process_time()
        model.extract([text])
        between = time.process_time()
        model.lm(**model.tokenizer(text, return_tensors="pt"), logits_to_keep=1)
        seconds += between - began, time.process_time() - between
    print(f"one short text, over a stock pass: {seconds[0] / seconds[1]:.2f}")
    everything = " ".join(texts_of(task.test)).split()
    for count in (1_000, 10_000):
        began, _ = time.process_time(), model.extract([" ".join(everything[:count])])
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(
            f"{count:,} words: {time.process_time() - began:.1f} s; the process has peaked at {peak:.0f} MB", flush=True
        )


@torch.no_grad()
def main():
    experiments = {each.__name__: each for each in (accuracy, peers, documents, speed)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("experiment", choices=list(experiments))
    parser.add_argument("tasks", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M")
    parser.add_argument("--examples", type=int, nargs="+", default=[200], help="the first training rows")
    parser.add_argument("--rows", type=int, default=10**6)
    flags = parser.parse_args()
    for task in map(TaskData.load, flags.tasks):
        draws = [(f"{len(rows)} examples", rows) for rows in map(task.pool().first, flags.examples)]
        experiments[flags.experiment](replace(task, test=task.test.first(flags.rows)), draws, flags)


if __name__ == "__main__":
    main()
