"""Trains the models that tell a message from boilerplate, on tuning tasks whose texts are given made-up boilerplate.

python benchmarks/fit_relevance.py DATA/metatrain

There are three: a regression on words, and the two networks of `batchicl/aggregators/reader/relevance.py`. The script
prints the accuracy on each task under networks that were trained on the other tasks, and then writes the shipped
weights. The phrases in relevance_parts.json are model-written. The benchmark that reports the result has other phrases.
"""

import argparse
import json
import random
import warnings
from dataclasses import dataclass, replace
from functools import cache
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
# Each setting names a task, its examples a class, the LM's size, and the form into which `reshaped` puts its texts.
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
# A text of each of these forms is joined from this many texts of one class.
JOINED_TEXTS = {"two": 2, "five": 5}
# The accuracy is reported for these kinds of message.
KINDS = ("clean", "noisy", "advert")
# Boilerplate is set off from the message by one of these, so half of the time by a mere space.
GAPS = ("\n", "\n\n", " ", " ")
ADVERT_GAPS = ("\n", " ", " ", " ")

# The numbers from here on, and the chances with which messages are made up, are rough choices, not tuned.
# A setting's messages are made from this many test rows.
ROWS = 70
# A setting with the larger LM or with the longest texts takes only this many, to save time.
ROWS_WHEN_SLOW = 40
# The tasks are split into this many folds, for the printed accuracy.
FOLDS = 4
# The regression on words takes this many of each task's last training texts as messages.
TEXTS_FOR_WORDS = 300
# Each network has one hidden layer of this width.
WIDTH = 16
# Each is trained on all its rows at once, for this many steps of Adam.
STEPS = 400
LEARNING_RATE = 0.02
WEIGHT_DECAY = {"whole": 3e-3, "passage": 4e-4}
# Standardised inputs get noise of this size in training, since another LM or task shifts them a little.
INPUT_NOISE = 0.15
# This is added to each input's spread, so that one which hardly varies is not blown up.
MIN_SPREAD = 0.05
# This potential keeps padding out of a message.
PADDING_POTENTIAL = -30.0


# Making up messages.


@dataclass
class Message:
    """A message is a text, with whatever boilerplate was put before and after it."""

    before: str
    text: str
    after: str
    label: object
    kind: str

    @property
    def whole(self):
        return self.before + self.text + self.after

    def overlaps(self, start, end):
        """Tell whether these characters of the whole include some of the text itself."""
        return min(end, len(self.before + self.text)) > max(start, len(self.before))


def with_full_stop(text):
    return text + "." if text[-1].isalnum() else text


def first_fields(rows):
    return [next(iter(text.values())) for text in rows.texts]


def reshaped(rows, form, chance):
    """Return rows whose texts have several sentences or lines: a lead-in and a text, or several texts of one class."""
    texts = [text.strip() for text in first_fields(rows)]
    if form == "led in":
        # The number keeps the lead-ins from being sentences that the examples share.
        texts = [
            f"{chance.choice(PARTS['lead_ins'])[:-1]} {number}.{chance.choice(GAPS)}{text}"
            for number, text in enumerate(texts)
        ]
    elif form:
        by_class = {}
        for text, label in zip(texts, rows.labels, strict=True):
            by_class.setdefault(label, []).append(text)
        groups = [chance.choices(by_class[label], k=JOINED_TEXTS[form]) for label in rows.labels]
        texts = [" ".join(map(with_full_stop, group)) for group in groups]
    return Rows([dict.fromkeys(rows.texts[0], text) for text in texts], rows.labels)


def with_boilerplate(text, label, other_text, chance):
    """Give a text an opening, a closing, both, or a quoted reply, which may quote `other_text`."""

    def phrase(kind, **more):
        return chance.choice(PARTS[kind]).format(name=chance.choice(PARTS["names"]), **more)

    kind = chance.choice(["opening", "closing", "closing", "closing", "both", "both", "quote"])
    before = ""
    after = ""
    if kind in ("opening", "both"):
        before = phrase("openings") + chance.choice(GAPS)
    if kind in ("closing", "both"):
        after = chance.choice(GAPS) + phrase("closings")
        if chance.random() < 0.25:
            after += "\n" + phrase("closings")
    if kind == "quote":
        if chance.random() < 0.2:  # the text itself is what is quoted, under a reminder
            before = phrase("nudges") + "\n\n" + phrase("quotes", q="")
        else:
            quoted = chance.choice([other_text, other_text, phrase("replies")])
            after = "\n\n" + phrase("quotes", q=quoted)
    if after.startswith(" ") and chance.random() < 0.6:
        text = with_full_stop(text)
    return Message(before, text, after, label, "noisy")


def messages(rows, chance):
    """Yield each text clean, twice with boilerplate, and at times lengthened. Every other one also gets an advert."""
    texts = first_fields(rows)
    labelled = list(zip(texts, rows.labels, strict=True))
    for text, label in labelled:
        yield Message("", text, "", label, "clean")
        for _ in range(2):
            yield with_boilerplate(text, label, chance.choice(texts), chance)

        # A further sentence of the message may turn its meaning, so these have no label.
        more = chance.choice([chance.choice(texts), *chance.sample(PARTS["follow_ups"], 2)])
        if chance.random() < 0.8:
            longer = f"{with_full_stop(text)} {more}"
        else:
            longer = f"{chance.choice(PARTS['lead_ins'])} {text}"
        draw = chance.random()
        if draw < 0.35:
            yield Message("", longer, "", None, "longer")
        elif draw < 0.6:
            yield replace(with_boilerplate(longer, None, chance.choice(texts), chance), kind="longer, noisy")
    for text, label in labelled[::2]:
        advert = chance.choice(ADVERT_GAPS) + chance.choice(PARTS["adverts"])
        yield Message("", text, advert, label, "advert")


# Reading them.


class CachedFeaturiser:
    """This stands in for a `Featuriser`, and keeps each text's features in a file."""

    def __init__(self, featuriser, path):
        self.featuriser = featuriser
        self.path = path
        self.rows = torch.load(path) if path.exists() else {}

    def of_texts(self, lm, texts):
        new = sorted({text for text in texts if text not in self.rows})
        if new:
            tensors = self.featuriser.of_texts(lm, new).tensors
            self.rows |= {text: [part[row].clone() for part in tensors] for row, text in enumerate(new)}
            torch.save(self.rows, self.path)
        by_tensor = zip(*(self.rows[text] for text in texts), strict=True)
        return Features(texts, *map(torch.stack, by_tensor))


@cache
def load_model(size):
    return AutoBatchICL.from_pretrained(f"HuggingFaceTB/SmolLM2-{size}", dtype="float32", progress=False)


def draw_examples(data, shots, form, chance):
    """Draw a task's examples in the given form. Joined texts are made from three times as many rows."""
    rows = data.draw(3 * shots if form in JOINED_TEXTS else shots, 0)
    examples = reshaped(rows, form, chance)
    if not form:
        return examples
    return Rows.join(of_class.first(shots) for of_class in data.grouped(examples, chance).values())


class Setting:
    """A setting holds a fitted reader, messages for it, and the networks' training rows from those messages."""

    def __init__(self, data_folder, cache_folder, task, shots, size, form):
        self.task = task
        self.name = f"{task}-{shots}-{size}"
        if form:
            self.name += f"-{form}"
        data = TaskData.load(data_folder / task)
        chance = random.Random(self.name)
        examples = draw_examples(data, shots, form, chance)

        saved_fit = cache_folder / f"{self.name}.state.pt"
        earlier = torch.load(saved_fit) if saved_fit.exists() else None
        self.fit = load_model(size).fit(data.task(examples), earlier=earlier)
        if earlier is None:
            torch.save(self.fit.lm.as_tensors(), saved_fit)
        state = self.fit.state
        featuriser = CachedFeaturiser(state.featuriser, cache_folder / f"{self.name}.pt")
        self.selector = LatentPassageSelector(self.fit.lm, featuriser, state.head, state.labelled.features)
        self.fit.passages = self.selector

        rows = ROWS if size == "135M" and form != "five" else ROWS_WHEN_SLOW
        self.messages = list(messages(reshaped(data.test.first(rows), form, chance), chance))
        splits = [(message, self.selector.splitter.split((message.whole,))) for message in self.messages]
        with_passages = [(message, split) for message, split in splits if len(split) > 1]
        # For each network, this has a list of each text's inputs [rows, inputs], and a list of its truth [rows].
        self.training_rows = {"whole": self._whole_rows(with_passages), "passage": self._passage_rows(with_passages)}

    def _whole_rows(self, pairs):
        """Give each text one row, which is true if the text has boilerplate."""
        pairs = [(message, split) for message, split in pairs if not split.is_long and message.kind != "longer"]
        inputs = self.selector.whole_inputs([split for _, split in pairs], FeatureCache())
        truth = [torch.tensor([message.whole != message.text]) for message, _ in pairs]
        return list(inputs[:, None]), truth

    def _passage_rows(self, pairs):
        """Give each passage one row, which is true if the passage is part of the message."""
        inputs = self.selector.passage_inputs([split for _, split in pairs], FeatureCache())
        truth = [
            torch.tensor([message.overlaps(*split.spans[at]) for at in split.read_alone]) for message, split in pairs
        ]
        return inputs, truth

    def accuracy(self, kind):
        """Return the reader's accuracy on the messages of one kind, in points."""
        chosen = [message for message in self.messages if message.kind == kind]
        answers = self.fit.predict([message.whole for message in chosen]).labels(self.fit.task.class_array())
        return 100 * np.mean([answer == message.label for answer, message in zip(answers, chosen, strict=True)])


# Training.


def train_word_regression(data_folder):
    """Return the weights of the regression that tells a message's sentences from boilerplate by their words.

    Its phrases are not those that the networks are trained on, or the networks would rely on it too far.
    """
    task_sentences = []
    for task in sorted({task for task, *_ in SETTINGS}):
        for text in TaskData.load(data_folder / task).train.texts[-TEXTS_FOR_WORDS:]:
            task_sentences += [value[start:end] for value in text.values() for start, end in sentences(value)]
    # Each group has its texts, whether they are messages, and its share of the total weight.
    groups = [(PARTS["boilerplate_for_words"], 0, 1.0), (PARTS["messages_for_words"], 1, 0.3), (task_sentences, 1, 1.0)]
    rows = [(text, is_message, 1000 * share / len(group)) for group, is_message, share in groups for text in group]
    texts, truth, weights = zip(*rows, strict=True)
    found = LogisticRegression(C=3, max_iter=500).fit(term_rows(list(texts)), truth, weights)
    return {"words.weight": torch.tensor(found.coef_[0]).float(), "words.bias": torch.tensor(found.intercept_).float()}


def log_within(potentials):
    """Compute `passages.log_within` for a batch [texts, passages, 3], with gradients."""
    within, first, last = potentials.double().unbind(-1)
    totals = within.cumsum(-1)
    starts = (first - totals + within).logcumsumexp(-1)
    ends = last + totals
    return starts + ends.flip(-1).logcumsumexp(-1).flip(-1) - (starts + ends).logsumexp(-1, keepdim=True)


@torch.enable_grad()
def train_network(name, settings):
    """Train the network "whole" or "passage", and return its weights for inputs that are not standardised."""
    inputs = [rows for setting in settings for rows in setting.training_rows[name][0]]
    truth = [rows.double() for setting in settings for rows in setting.training_rows[name][1]]
    rows = torch.cat(inputs).asinh()
    mean = rows.mean(0)
    spread = rows.std(0) + MIN_SPREAD
    padded_truth = pad_sequence(truth, batch_first=True, padding_value=-1)  # [texts, rows]
    is_row = padded_truth >= 0

    torch.manual_seed(0)
    outputs = 1 if name == "whole" else 3
    network = nn.Sequential(nn.Linear(len(mean), WIDTH), nn.Tanh(), nn.Linear(WIDTH, outputs))
    optimiser = torch.optim.Adam(network.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY[name])
    for _ in range(STEPS):
        optimiser.zero_grad()
        scores = network((rows - mean) / spread + INPUT_NOISE * torch.randn_like(rows))
        if name == "whole":
            probabilities = scores[:, 0].double().sigmoid()
        else:
            potentials = torch.full((*is_row.shape, outputs), PADDING_POTENTIAL).index_put((is_row,), scores)
            probabilities = log_within(potentials)[is_row].exp()
        nn.functional.binary_cross_entropy(probabilities.clamp(1e-9, 1 - 1e-9), padded_truth[is_row]).backward()
        optimiser.step()

    # The standardisation is folded into the first layer.
    weights = {key: value.clone() for key, value in network.state_dict().items()}
    weights["0.weight"] /= spread
    weights["0.bias"] -= weights["0.weight"] @ mean
    return {f"{name}.{key}": value for key, value in weights.items()}


def train_networks(settings):
    """Return the weights of both networks, along with those of the regression on words."""
    of_words = {
        name: torch.from_numpy(value) for name, value in relevance_weights().items() if name.startswith("words.")
    }
    return of_words | train_network("whole", settings) | train_network("passage", settings)


def cross_validate(settings):
    """Return each setting's accuracies under networks that never met its task, and with every short text read whole."""
    tasks = sorted({setting.task for setting in settings})
    results = {}
    for fold in range(FOLDS):
        held_tasks = tasks[fold::FOLDS]
        weights = train_networks([setting for setting in settings if setting.task not in held_tasks])
        with patch.dict(relevance_weights(), {name: weight.numpy() for name, weight in weights.items()}):
            for setting in settings:
                if setting.task not in held_tasks:
                    continue
                results[setting.name] = {kind: setting.accuracy(kind) for kind in KINDS}
                with patch.object(relevance, "DOUBT", float("inf")):
                    results[setting.name] |= {f"{kind}, whole": setting.accuracy(kind) for kind in KINDS}
    return pd.DataFrame(results).T


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--cache", type=Path, default=Path("runs/relevance"))
    flags = parser.parse_args()
    flags.cache.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    # The regression on words is saved first, since its scores are among the networks' inputs.
    save_file(train_word_regression(flags.data), WEIGHTS_FILE)
    settings = [Setting(flags.data, flags.cache, *setting) for setting in SETTINGS]
    table = cross_validate(settings)
    print(pd.concat([table, table.mean().to_frame("mean").T]).to_markdown(floatfmt=".1f"))
    save_file(train_networks(settings), WEIGHTS_FILE)


if __name__ == "__main__":
    main()
