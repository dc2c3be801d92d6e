"""Accuracy when the queries differ from the examples.

python benchmarks/boilerplate.py boilerplate TASK_FOLDER...
python benchmarks/boilerplate.py hidden TASK_FOLDER... --filler TASK_FOLDER
python benchmarks/boilerplate.py cost TASK_FOLDER...
python benchmarks/boilerplate.py off_topic TASK_FOLDER...
"""

import argparse
import random
import re
import time
from functools import partial

import numpy as np
import pandas as pd

from batchicl import AutoBatchICL
from batchicl.aggregators import ReaderAggregator
from batchicl.data.tasks import TaskData

QUOTED_ROWS, FILLER_WORDS = 128, 300
NAMES = [f"{first} {last}" for first in ("Ana", "Tom", "Mei", "Omar") for last in ("Ruiz", "Baker", "Chen", "Vogt")]
BOILERPLATE = {
    "footer": "{text}\n\nThis email is meant only for its addressee. If it reached you in error, please delete it.",
    "greeting": "Dear team, I hope that you are all having a good week. {text}",
    "signature": "{text}\nKind regards,\n{name}\nSent from my phone",
    "like a class": "{text} Love great music? Play our best songs, and get the latest sports and business news.",
    "quoted reply": "{text}\n\nOn Wed, 9 Jun 2021, {name} wrote:\n> {other}",
}


def accuracy(model, texts, labels):
    return 100 * np.mean(model.predict(texts) == np.array(labels, dtype=object))


def plain(rows):
    return [text for (text,) in map(dict.values, rows.texts)]


def boilerplate(fit, task, test, flags):
    """Every query gets the same kind of boilerplate. A quoted reply is another row."""
    chance, model, pool = random.Random(0), fit(), plain(task.pool().first(QUOTED_ROWS))

    def dressed(texts, form):
        return [form.format(text=text, name=chance.choice(NAMES), other=chance.choice(pool)[:200]) for text in texts]

    yield "clean", accuracy(model, plain(test), test.labels)
    for name in flags.forms:
        queries = dressed(plain(test), BOILERPLATE[name])
        yield name, accuracy(model, queries, test.labels)
        if flags.examples_too:
            signed = fit(change=partial(dressed, form=BOILERPLATE[name]))
            yield f"{name}, examples too", accuracy(signed, queries, test.labels)
            yield f"{name}, examples only", accuracy(signed, plain(test), test.labels)


def hidden(fit, task, test, flags):
    """Each query stands at a random place among sentences from another task's texts."""
    sentences = re.split(r"(?<=\.)\s+", " ".join(plain(TaskData.load(flags.filler).train.first(50))))
    chance, model, texts = random.Random(0), fit(), []
    for text in plain(test):
        parts = []
        while len(" ".join(parts).split()) < FILLER_WORDS:
            parts.append(chance.choice(sentences))
        parts.insert(chance.randint(0, len(parts)), text.rstrip() + "." * text.rstrip()[-1].isalnum())
        texts.append(" ".join(parts))
    yield "clean", accuracy(model, plain(test), test.labels)
    yield "hidden", accuracy(model, texts, test.labels)


def cost(fit, task, test, flags):
    """The processor time for clean queries, over that of a reader that reads no passages. The two take turns."""
    models, seconds = [fit(aggregator=ReaderAggregator(passages=on)) for on in (True, False)], [0.0, 0.0]
    for model in models:
        model.predict(["Hello.\nThis makes what is made only once."])
    for start in range(0, len(test), 20):
        for number, model in enumerate(models):
            began = time.process_time()
            model.predict(plain(test)[start : start + 20])
            seconds[number] += time.process_time() - began
    yield "time, % of reading whole", 100 * seconds[0] / seconds[1]


def off_topic(fit, task, test, flags):
    """The median confidence, as the commands give it."""
    model, fits = fit(), np.array([label is not None for label in test.labels])
    confidence = 100 * model.predict_proba(plain(test)).max(1) * model.in_scope(plain(test))
    yield "in scope", np.median(confidence[fits])
    yield "off topic", np.median(confidence[~fits])


def main() -> None:
    experiments = {each.__name__: each for each in (boilerplate, hidden, cost, off_topic)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=list(experiments))
    parser.add_argument("tasks", nargs="+", help="of one text field")
    parser.add_argument("--filler", help="a task whose texts are running prose")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M")
    parser.add_argument("--shots", type=int, default=8)
    parser.add_argument("--rows", type=int, default=100)
    parser.add_argument("--forms", nargs="+", choices=list(BOILERPLATE), default=list(BOILERPLATE))
    parser.add_argument("--examples-too", action="store_true", help="also with the boilerplate on the examples")
    flags = parser.parse_args()
    if flags.experiment == "hidden" and not flags.filler:
        parser.error("hidden needs --filler")
    loaded, results = AutoBatchICL.from_pretrained(flags.model, progress=False), {}
    for task in map(TaskData.load, flags.tasks):
        examples = task.draw(flags.shots, seed=0)

        def fit(task=task, examples=examples, change=list, aggregator="reader"):
            return loaded.with_aggregator(aggregator).fit(change(plain(examples)), examples.labels, **task.fit_options)

        results[task.name] = dict(experiments[flags.experiment](fit, task, task.test.first(flags.rows), flags))
    table = pd.DataFrame(results)
    print(table.assign(mean=table.mean(axis=1)).to_markdown(floatfmt=".1f"))


if __name__ == "__main__":
    main()
