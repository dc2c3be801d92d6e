"""`nearest` against stock `generate` on the six nearest examples by character TF-IDF, and against its own variants.

python benchmarks/generation.py TASK_FOLDER... --methods nearest stock mean free side_by_side no_coverage
"""

import argparse
import time
from dataclasses import replace

import pandas as pd
import torch
from sklearn.feature_extraction.text import TfidfVectorizer

from batchicl import AutoBatchICL
from batchicl.aggregators import NearestAggregator
from batchicl.data.tasks import TaskData
from batchicl.studies.cells import RunResult, measures

SHOTS, STOCK_BATCH, MEAN_EXAMPLES = 6, 16, 6


class SideBySide(NearestAggregator):
    """The same examples as cached blocks. Only its answers count: it runs the queries one by one."""

    def forward(self, lm, state, queries):
        for query in queries:
            query.shots = query.shots or self.choose(lm, state, [query])[0]
        own = (lm.run([query], context="parallel", examples=query.shots, score=True).scores for query in queries)
        return torch.cat(list(own))


def ours(loaded, task, examples, aggregator, constrained=True):
    labels = examples.given_labels if constrained else list(map(str, examples.labels))
    fit = loaded.with_aggregator(aggregator).fit(examples.texts, labels, **task.fit_options).predictor_
    return lambda texts, tokens: fit.predict(texts, max_new_tokens=tokens).strings()


def stock(loaded, task, examples):
    """Prompts of like length share a batch, which ends once all of its rows have reached a newline."""
    lm, tokenizer, read = (
        loaded.lm,
        loaded.tokenizer,
        task.task(replace(examples, labels=list(map(str, examples.labels)))),
    )
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    grams = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 4), sublinear_tf=True)
    index = grams.fit_transform(map("\n".join, read.texts))
    shots = [
        read.template.cue(text) + read.template.gap + own for text, own in zip(read.texts, read.answers, strict=True)
    ]
    stops = [token for token in range(len(tokenizer)) if "\n" in tokenizer.decode([token])] + [tokenizer.eos_token_id]

    def generate(texts, tokens):
        queries, answers = read.read_texts(texts), {}
        nearest = (grams.transform(map("\n".join, queries)) @ index.T).toarray().argsort(1)[:, -SHOTS:]
        prompts = [
            "\n\n".join([read.instruction, *(shots[at] for at in own), read.template.cue(query)])
            for query, own in zip(queries, nearest, strict=True)
        ]
        order = sorted(range(len(prompts)), key=lambda row: len(prompts[row]))
        for rows in (order[at : at + STOCK_BATCH] for at in range(0, len(order), STOCK_BATCH)):
            inputs = tokenizer([prompts[row] for row in rows], padding=True, return_tensors="pt").to(lm.device)
            ids = lm.generate(
                **inputs, max_new_tokens=tokens, do_sample=False, eos_token_id=stops, pad_token_id=stops[-1]
            )
            new = tokenizer.batch_decode(ids[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
            answers.update(zip(rows, (text.partition("\n")[0].strip() for text in new), strict=True))
        return [answers[row] for row in range(len(prompts))]

    return generate


METHODS = {
    "nearest": lambda *given: ours(*given, "nearest"),
    "stock": stock,
    "mean": lambda loaded, task, examples: ours(loaded, task, examples.first(MEAN_EXAMPLES), "mean"),
    "free": lambda *given: ours(*given, "nearest", constrained=False),
    "side_by_side": lambda *given: ours(*given, SideBySide()),
    "no_coverage": lambda *given: ours(*given, NearestAggregator(coverage=0)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+")
    parser.add_argument("--methods", nargs="+", choices=list(METHODS), default=["nearest", "stock"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M")
    parser.add_argument("--examples", type=int, default=300)
    parser.add_argument("--rows", type=int, default=200)
    flags = parser.parse_args()
    loaded = AutoBatchICL.from_pretrained(flags.model, progress=False)
    for task in map(TaskData.load, flags.tasks):
        examples, test, results = task.draw(flags.examples, 0), task.test.first(flags.rows), {}
        tokens = max(32, 3 * max(map(len, loaded.tokenizer(list(map(str, examples.labels))).input_ids)) // 2)
        for name in flags.methods:
            generate, start = METHODS[name](loaded, task, examples), time.perf_counter()
            answers = generate(test.texts, tokens)
            milliseconds = 1000 * (time.perf_counter() - start)
            results[name] = measures(RunResult(task.name, name, 0, 0, [], test.labels, answers, 0, 0))
            written = sum(map(len, loaded.tokenizer(answers).input_ids))
            results[name] |= {"ms a query": milliseconds / len(test), "ms a token": milliseconds / max(written, 1)}
        print(pd.DataFrame(results).T.rename_axis(task.name).to_markdown(floatfmt=".1f"), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
