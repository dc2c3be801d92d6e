"""Whether the defaults hold on files as people have them. No default changes without this table.

python benchmarks/robustness.py DATA/metatrain --shots 2 4 8
python benchmarks/robustness.py DATA/metatrain --shots 4 --ablate

Each trial fits the same examples with a file of unlabelled texts and without it, and tests both models on the same
rows. Latents and results are kept in --output, so a second process with other --tasks can share the work, and a rerun
after a change to the library runs no LM.
"""

import argparse
import json
import warnings
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from ablations import MECHANISMS
from latent_cache import cached_latents
from real_files import CONDITIONS, Draw
from sklearn.metrics import confusion_matrix

from batchicl import AutoBatchICL
from batchicl.data.rows import Rows
from batchicl.data.tasks import TaskData
from batchicl.prediction.metrics import CALIBRATION_BINS
from batchicl.utils.hashing import digest_of, package_digest

TASKS = [
    "clickbait",
    "mpqa",
    "snips",
    "clinc_domain",
    "customer_reviews",
    "tweet_sentiment",
    "stackoverflow",
    "tweet_irony",
    "tweet_valence",
    "sib_topic",
    "sts_headlines",
]
ORDERED_TASKS = ["tweet_valence"]
OFF_TOPIC_TASK, FOREIGN_TASKS = "cola", ["xsid_german", "nusax_sentiment"]
METRICS = ["accuracy", "macro-F1", "rare recall", "calibration error"]


def load_draws(folder, names, shot_counts):
    off_topic = [text["text"] for text in TaskData.load(folder / OFF_TOPIC_TASK).test.texts]
    foreign = Rows.join(TaskData.load(folder / name).train for name in FOREIGN_TASKS)
    for shots, name in product(shot_counts, names):
        task = TaskData.load(folder / name)
        if name in ORDERED_TASKS:
            task = replace(task, label_order=tuple(json.loads((folder / name / "task.json").read_text())["labels"]))
        yield Draw(task, shots, off_topic, foreign)


def measure(probabilities, classes, trial):
    """The metrics out of 100, with the test rows weighted to the trial's shares of the classes."""
    truth = np.array([classes.index(label) for label in trial.test.labels])
    sizes = np.bincount(truth, minlength=len(classes))
    shares = np.array([trial.shares.get(label, 0.0) for label in classes]) * (sizes > 0)
    weights = shares[truth] / sizes[truth] / shares.sum()
    answers, confidence = probabilities.argmax(1), probabilities.max(1)
    matrix = confusion_matrix(truth, answers, labels=range(len(classes)), sample_weight=weights)
    right, wanted, given = (part[shares > 0] for part in (matrix.diagonal(), matrix.sum(1), matrix.sum(0)))
    bins = np.minimum((confidence * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
    values = (
        right.sum(),
        np.mean(2 * right / (wanted + given)),
        np.mean((right / wanted)[np.isclose(wanted, wanted.min())]),  # over all the classes that are rarest
        np.abs(np.bincount(bins, weights * (confidence - (answers == truth)))).sum(),
    )
    return {name: 100 * float(value) for name, value in zip(METRICS, values, strict=True)}


class Runner:
    """Runs trials through the public calls. Conditions that differ only in their files share one fit without a file."""

    def __init__(self, model, **options):
        """The `options` are keywords of `fit`, for the fits with a file."""
        self.model = model
        self.options = options
        self._answers = {}

    def scores(self, task, trial, with_file):
        examples, file = trial.examples, trial.file if with_file else None
        key = digest_of(examples.texts, examples.labels, file, trial.test.texts)
        if key not in self._answers:
            descriptions = None if examples else {label: label for label in sorted(trial.shares)}
            options = task.fit_options | {"unlabelled": file, "descriptions": descriptions}
            options |= self.options if with_file else {}
            self.model.fit(examples.texts, examples.labels, **options)
            self._answers[key] = self.model.predict_proba(trial.test.texts), self.model.classes_.tolist()
        return measure(*self._answers[key], trial)


def run(runner, draws, conditions, folder, sides=("without", "with")):
    """A record for each draw and condition. Those that `folder` has are not run again."""
    folder.mkdir(parents=True, exist_ok=True)
    records = []
    for draw, condition in product(draws, conditions):
        trial = CONDITIONS[condition](draw)
        record = {"task": draw.task.name, "shots": draw.shots, "condition": condition}
        for side in sides:
            path = folder / f"{digest_of(trial, side)}.json"
            if not path.exists():
                path.write_text(json.dumps(runner.scores(draw.task, trial, side == "with")))
            record |= {f"{name} {side}": value for name, value in json.loads(path.read_text()).items()}
        records.append(record)
    return pd.DataFrame(records)


def harm_table(results):
    """For each condition, the means without the file and with it, and the worst trial's change in macro-F1."""
    results = results.assign(change=results["macro-F1 with"] - results["macro-F1 without"])
    groups = results.groupby("condition", sort=False)
    means = groups.mean(numeric_only=True).map("{:.1f}".format)
    table = pd.DataFrame({name: means[f"{name} without"] + " → " + means[f"{name} with"] for name in METRICS})
    return table.assign(**{"worst trial": groups["change"].min(), "trials": groups.size()})


def ablation_table(defaults, load, draws, conditions, folder, names):
    """For each mechanism and condition, the mean macro-F1 with the mechanism less that without it.

    The mean is over the tasks that the mechanism applies to. Both sides have the file.
    """
    keys = ["task", "shots", "condition"]
    default = defaults.set_index(keys)["macro-F1 with"]
    gains = {"mixture": default - defaults.set_index(keys)["macro-F1 without"]}
    for name in names:
        mechanism = MECHANISMS[name]
        chosen = [draw for draw in draws if mechanism.applies_to(draw)]
        wanted = [condition for condition in conditions if condition in (mechanism.conditions or conditions)]
        if chosen and wanted:
            runner = Runner(load(**mechanism.load_options), **mechanism.fit_options)
            with mechanism.patched():
                results = run(runner, chosen, wanted, folder / name.replace(" ", "_"), ["with"])
            change = (results.set_index(keys)["macro-F1 with"] - default).dropna()
            gains[name] = -change if mechanism.is_default else change
    return pd.DataFrame({name: gain.groupby("condition").mean() for name, gain in gains.items()}).loc[conditions]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of the tuning tasks")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--dtype", help="such as float32, to compare the default with the exact LM")
    parser.add_argument("--tasks", nargs="+", default=TASKS)
    parser.add_argument("--shots", type=int, nargs="+", default=[4], help="each number gets its own draw of examples")
    parser.add_argument("--conditions", nargs="+", choices=list(CONDITIONS), default=list(CONDITIONS))
    parser.add_argument("--ablate", nargs="*", choices=list(MECHANISMS), help="switch off these, or each in turn")
    parser.add_argument("--output", type=Path, default=Path("runs/robustness"))
    flags = parser.parse_args()
    warnings.simplefilter("ignore")
    draws = list(load_draws(flags.data, flags.tasks, flags.shots))
    folder = flags.output / Path(flags.model).name
    results_folder = folder / digest_of(package_digest(), flags.dtype)
    load = partial(AutoBatchICL.from_pretrained, flags.model, dtype=flags.dtype, progress=False)
    with cached_latents(folder / "latents.sqlite"):
        results = run(Runner(load()), draws, flags.conditions, results_folder)
        results.to_csv(results_folder / "trials.csv", index=False)
        print(harm_table(results).to_markdown(floatfmt=".1f"), flush=True)
        if flags.ablate is not None:
            names = flags.ablate or list(MECHANISMS)
            gains = ablation_table(results, load, draws, flags.conditions, results_folder, names)
            print("\nThe gain in macro-F1 from each mechanism:\n", gains.to_markdown(floatfmt=".1f"), sep="\n")


if __name__ == "__main__":
    main()
