"""Trains the reader's relevance models, on tuning tasks whose texts are given made-up boilerplate.

python benchmarks/fit_relevance.py DATA/metatrain

It prints accuracy on each task under networks that were trained on the others, and then writes the shipped weights.
The phrases in relevance_parts.json are model-written. `traffic.py`, which reports the result, has others.
"""

import argparse
import json
import random
import warnings
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from safetensors.torch import save_file
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from batchicl import AutoBatchICL
from batchicl.aggregators.reader import relevance
from batchicl.aggregators.reader.features import Features
from batchicl.aggregators.reader.relevance import LatentPassageSelector
from batchicl.data.rows import Rows
from batchicl.data.tasks import TaskData
from batchicl.prediction.boilerplate import WEIGHTS_FILE, relevance_weights, term_rows
from batchicl.task.sentences import sentences
from batchicl.utils.feature_cache import FeatureCache

PARTS = json.loads(Path(__file__).with_name("relevance_parts.json").read_text(encoding="utf-8"))
# The task, examples a class, the LM's size, and how its texts are reshaped.
SETTINGS = [
    ("clinc_domain", 4, "135M", None),
    ("customer_reviews", 8, "135M", None),
    ("tweet_sentiment", 8, "135M", None),
    ("snips", 2, "135M", None),
    ("tweet_irony", 8, "135M", None),
    ("sib_topic", 3, "135M", None),
    ("tweet_valence", 3, "135M", None),
    ("clickbait", 2, "135M", None),
    ("stackoverflow", 2, "135M", None),
    ("goemotions", 2, "135M", None),
    ("customer_reviews", 2, "135M", None),
    ("mpqa", 5, "135M", "led in"),
    ("sib_topic", 2, "135M", "two"),
    ("customer_reviews", 4, "135M", "five"),
    ("sib_topic", 2, "135M", "five"),
    ("clinc_domain", 2, "135M", "led in"),
    ("tweet_sentiment", 4, "135M", "two"),
    ("clickbait", 4, "135M", "led in"),
    ("customer_reviews", 8, "360M", None),
    ("tweet_sentiment", 4, "360M", None),
    ("clinc_domain", 2, "360M", None),
    ("tweet_valence", 2, "360M", None),
]
ROWS, WIDTH, FOLDS = 70, 16, 4
KINDS = ("clean", "noisy", "advert")
GAPS = ("\n", "\n\n", " ", " ")


class CachedFeaturiser:
    def __init__(self, featuriser, path):
        self.featuriser, self.path = featuriser, path
        self.rows = torch.load(path) if path.exists() else {}

    def of_texts(self, lm, texts):
        if new := sorted({text for text in texts if text not in self.rows}):
            tensors = self.featuriser.of_texts(lm, new).tensors
            self.rows |= {text: [part[row].clone() for part in tensors] for row, text in enumerate(new)}
            torch.save(self.rows, self.path)
        return Features(texts, *map(torch.stack, zip(*(self.rows[text] for text in texts), strict=True)))


@dataclass
class Message:
    before: str
    text: str
    after: str
    label: object
    kind: str

    def overlaps(self, start, end):
        return min(end, len(self.before + self.text)) > max(start, len(self.before))

    @property
    def whole(self):
        return self.before + self.text + self.after


def ended(text):
    return text + "." * text[-1].isalnum()


def reshaped(rows, form, chance):
    """Texts of several sentences or lines, made from those of one class."""
    texts = [next(iter(text.values())).strip() for text in rows.texts]
    if form == "led in":
        texts = [
            f"{chance.choice(PARTS['lead_ins'])[:-1]} {n}.{chance.choice(GAPS)}{text}" for n, text in enumerate(texts)
        ]
    elif form:
        alike = {
            label: [text for text, y in zip(texts, rows.labels, strict=True) if y == label] for label in rows.classes()
        }
        texts = [" ".join(map(ended, chance.choices(alike[y], k=2 if form == "two" else 5))) for y in rows.labels]
    return Rows([dict.fromkeys(rows.texts[0], text) for text in texts], rows.labels)


def with_boilerplate(text, label, other, chance):
    def phrase(kind, **more):
        return chance.choice(PARTS[kind]).format(name=chance.choice(PARTS["names"]), **more)

    kind = chance.choice(["opening", "closing", "closing", "closing", "both", "both", "quote"])
    before = phrase("openings") + chance.choice(GAPS) if kind in ("opening", "both") else ""
    after = chance.choice(GAPS) + phrase("closings") if kind in ("closing", "both") else ""
    after += "\n" + phrase("closings") if after and chance.random() < 0.25 else ""
    if kind == "quote" and chance.random() < 0.2:
        before = phrase("nudges") + "\n\n" + phrase("quotes", q="")
    elif kind == "quote":
        after = "\n\n" + phrase("quotes", q=chance.choice([other, other, phrase("replies")]))
    return Message(before, ended(text) if after[:1] == " " and chance.random() < 0.6 else text, after, label, "noisy")


def messages(rows, chance):
    texts = [next(iter(text.values())) for text in rows.texts]
    for text, label in zip(texts, rows.labels, strict=True):
        yield Message("", text, "", label, "clean")
        for _ in range(2):
            yield with_boilerplate(text, label, chance.choice(texts), chance)
        # A further sentence of the message may turn its meaning, so these have no label.
        more = chance.choice([chance.choice(texts), *chance.sample(PARTS["follow_ups"], 2)])
        longer = f"{ended(text)} {more}" if chance.random() < 0.8 else f"{chance.choice(PARTS['lead_ins'])} {text}"
        if (draw := chance.random()) < 0.35:
            yield Message("", longer, "", None, "longer")
        elif draw < 0.6:
            yield replace(with_boilerplate(longer, None, chance.choice(texts), chance), kind="longer, noisy")
    for text, label in list(zip(texts, rows.labels, strict=True))[::2]:
        yield Message("", text, chance.choice(("\n", " ", " ", " ")) + chance.choice(PARTS["adverts"]), label, "advert")


@cache
def loaded(size):
    return AutoBatchICL.from_pretrained(f"HuggingFaceTB/SmolLM2-{size}", dtype="float32", progress=False)


class Setting:
    def __init__(self, data, folder, task, shots, size, form):
        self.task, self.name = task, f"{task}-{shots}-{size}" + f"-{form}" * bool(form)
        data, chance, state = TaskData.load(data / task), random.Random(self.name), folder / f"{self.name}.state.pt"
        examples = reshaped(data.draw(shots * (3 if form in ("two", "five") else 1), 0), form, chance)
        examples = (
            Rows.join(part.first(shots) for part in data.grouped(examples, chance).values()) if form else examples
        )
        fit = loaded(size).fit(data.task(examples), earlier=torch.load(state) if state.exists() else None)
        if not state.exists():
            torch.save(fit.lm.as_tensors(), state)
        featuriser = CachedFeaturiser(fit.state.featuriser, folder / f"{self.name}.pt")
        self.reader = fit.passages = LatentPassageSelector(
            fit.lm, featuriser, fit.state.head, fit.state.labelled.features
        )
        self.fit = fit
        rows = ROWS if size == "135M" and form != "five" else ROWS * 4 // 7
        self.messages = list(messages(reshaped(data.test.first(rows), form, chance), chance))
        self.inputs = self._inputs()

    def _inputs(self):
        """For each network and text: its rows of inputs, and whether each is true."""

        pairs = [(message, self.reader.splitter.split((message.whole,))) for message in self.messages]
        pairs = [(message, split) for message, split in pairs if len(split) > 1]
        splits = [split for _, split in pairs]
        bears = [
            torch.tensor([message.overlaps(*split.spans[at]) for at in split.read_alone]) for message, split in pairs
        ]
        pairs = [(message, split) for message, split in pairs if not split.is_long and message.kind != "longer"]
        wholes = self.reader.whole_inputs([split for _, split in pairs], FeatureCache())
        return {
            "whole": (list(wholes[:, None]), [torch.tensor([message.whole != message.text]) for message, _ in pairs]),
            "passage": (self.reader.passage_inputs(splits, FeatureCache()), bears),
        }

    def accuracy(self, kind):
        rows = [message for message in self.messages if message.kind == kind]
        answers = self.fit.predict([message.whole for message in rows]).labels(self.fit.task.class_array())
        return 100 * np.mean([answer == message.label for answer, message in zip(answers, rows, strict=True)])


def word_weights(data):
    """Its phrases are not those that the networks are trained on, or they would trust it too far."""
    texts = [
        text
        for task in sorted({task for task, *_ in SETTINGS})
        for text in TaskData.load(data / task).train.texts[-300:]
    ]
    texts = [value[start:end] for text in texts for value in text.values() for start, end in sentences(value)]
    groups = [(PARTS["boilerplate_for_words"], 0, 1.0), (PARTS["messages_for_words"], 1, 0.3), (texts, 1, 1.0)]
    rows = [(text, truth, 1000 * share / len(group)) for group, truth, share in groups for text in group]
    texts, truth, weights = zip(*rows, strict=True)
    found = LogisticRegression(C=3, max_iter=500).fit(term_rows(list(texts)), truth, weights)
    return {"words.weight": torch.tensor(found.coef_[0]).float(), "words.bias": torch.tensor(found.intercept_).float()}


def log_within(potentials):
    """`passages.log_within` for a batch [texts, passages, 3], with gradients."""
    within, first, last = potentials.double().unbind(-1)
    totals = within.cumsum(-1)
    starts, ends = (first - totals + within).logcumsumexp(-1), last + totals
    return starts + ends.flip(-1).logcumsumexp(-1).flip(-1) - (starts + ends).logsumexp(-1, keepdim=True)


@torch.enable_grad()
def trained(settings):
    weights = {
        name: torch.from_numpy(weight) for name, weight in relevance_weights().items() if name.startswith("words.")
    }
    for name in ("whole", "passage"):
        inputs, truth = ([*chain(*part)] for part in zip(*(setting.inputs[name] for setting in settings), strict=True))
        rows = torch.cat(inputs).asinh()
        mean, spread = rows.mean(0), rows.std(0) + 0.05
        truth = pad_sequence([part.double() for part in truth], batch_first=True, padding_value=-1)
        is_row = truth >= 0
        torch.manual_seed(0)
        network = nn.Sequential(nn.Linear(len(mean), WIDTH), nn.Tanh(), nn.Linear(WIDTH, 1 if name == "whole" else 3))
        optimiser = torch.optim.Adam(network.parameters(), 0.02, weight_decay=3e-3 if name == "whole" else 4e-4)
        for _ in range(400):
            optimiser.zero_grad()
            # Another LM or task shifts the signals a little.
            scores = network((rows - mean) / spread + 0.15 * torch.randn_like(rows))
            if name == "whole":
                probabilities = scores[:, 0].double().sigmoid()
            else:
                padded = torch.full((*truth.shape, 3), -30.0).index_put((is_row,), scores)
                probabilities = log_within(padded)[is_row].exp()
            nn.functional.binary_cross_entropy(probabilities.clamp(1e-9, 1 - 1e-9), truth[is_row]).backward()
            optimiser.step()
        found = {key: value.clone() for key, value in network.state_dict().items()}
        found["0.weight"] /= spread
        found["0.bias"] -= found["0.weight"] @ mean
        weights |= {f"{name}.{key}": value for key, value in found.items()}
    return weights


def folds(settings):
    """Each setting, with networks that never met its task."""
    tasks = sorted({setting.task for setting in settings})
    for fold in range(FOLDS):
        weights = trained([setting for setting in settings if setting.task not in tasks[fold::FOLDS]])
        yield from ((setting, weights) for setting in settings if setting.task in tasks[fold::FOLDS])


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--cache", type=Path, default=Path("runs/relevance"))
    flags = parser.parse_args()
    flags.cache.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    save_file(word_weights(flags.data), WEIGHTS_FILE)
    settings, results = [Setting(flags.data, flags.cache, *setting) for setting in SETTINGS], {}
    for setting, weights in folds(settings):
        with patch.dict(relevance_weights(), {name: weight.numpy() for name, weight in weights.items()}):
            results[setting.name] = {kind: setting.accuracy(kind) for kind in KINDS}
            with patch.object(relevance, "DOUBT", float("inf")):
                results[setting.name] |= {f"{kind}, whole": setting.accuracy(kind) for kind in KINDS}
    table = pd.DataFrame(results).T
    print(pd.concat([table, table.mean().to_frame("mean").T]).to_markdown(floatfmt=".1f"))
    save_file(trained(settings), WEIGHTS_FILE)


if __name__ == "__main__":
    main()
