"""What `learn_from` gains from simulated teachers, against random rows, fixed weights and a sentence encoder.

python benchmarks/teachers.py TASK_FOLDER... --draws 3 --plot docs/teacher.png
python benchmarks/teachers.py TASK_FOLDER... --setfit-steps 300      # with benchmarks/peers-requirements.txt

Each draw's results are kept in --output, so the same command resumes.
"""

import argparse
import copy
import json
import random
import tempfile
import warnings
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import peers
import torch
from latent_cache import cached_latents
from simulated_teacher import Setting, text_of
from sklearn.linear_model import LogisticRegression

from batchicl import AutoBatchICL
from batchicl.aggregators.reader import head as head_module
from batchicl.app.teaching import lessons
from batchicl.data.tasks import TaskData
from batchicl.options import DEFAULT_MODEL
from batchicl.task.origins import Origin
from batchicl.train import train
from batchicl.utils import drawing

BUDGET = 300
RANDOM_CALLS = (50, 100, 200, 300)
FIXED_WEIGHTS = (1.0, 0.3)
INVERSE_PENALTIES = (1, 3, 10, 30, 100)


def taught(setting, accuracy, budget, curve=None):
    """Return a copy of the model after `learn_from`, and its record. `curve` gets (calls, accuracy) at each round."""
    model = copy.copy(setting.model)
    answer = setting.teacher(accuracy)
    calls = 0

    def teacher(texts):
        nonlocal calls
        if curve is not None:
            curve.append((calls, setting.accuracy(model)))
        calls += len(texts)
        return answer(texts)

    return model, lessons.learn_from(model, teacher, setting.file.texts, budget)


def on_random_rows(setting, accuracy, calls):
    """Return the accuracy after the teacher has labelled random rows. No calls are spent on testing it."""
    task = setting.model.predictor_.task
    rows = task.read_texts(setting.file.texts)
    texts = random.Random(setting.draw).sample(rows, len(rows))[:calls]
    labels = setting.teacher(accuracy)([task.shown(text)[0] for text in texts])
    origins = [*task.origins, *[Origin("teacher")] * len(texts)]
    task = task.with_examples(task.texts + texts, task.labels + labels, origins=origins)
    return setting.accuracy(copy.copy(setting.model).fit_task(task))


def with_fixed_weight(setting, model, weight):
    """Return the accuracy on the model's own labels, if each of the teacher's has the same weight."""

    def weigh(examples):
        if examples.taught is None:
            return examples
        return examples._replace(weights=torch.where(examples.taught, weight, examples.weights), taught=None)

    # The fit starts from the examples alone, so that it reuses none of the taught model's solutions.
    with patch.object(head_module, "weigh_taught", weigh):
        return setting.accuracy(copy.copy(setting.model).fit_task(model.predictor_.task))


def measure(setting):
    """Return one draw's figures, its curves of accuracy against calls, and the labels that the peers learn from."""
    curve = []
    model, record = taught(setting, 0.9, BUDGET, curve)
    figures = {"examples alone": setting.accuracy(setting.model), "90% teacher": setting.accuracy(model)}
    curve.append((record.calls, figures["90% teacher"]))
    figures["calls"] = record.calls
    figures["200 calls"] = setting.accuracy(taught(setting, 0.9, 2 * BUDGET // 3)[0])
    random_curve = [(calls, on_random_rows(setting, 0.9, calls)) for calls in RANDOM_CALLS]
    figures["300 random rows"] = random_curve[-1][1]
    figures["teacher at chance"] = setting.accuracy(taught(setting, 1 / len(model.classes_), BUDGET)[0])

    noisy, _ = taught(setting, 0.8, BUDGET)
    figures["80% teacher"] = setting.accuracy(noisy)
    for weight in FIXED_WEIGHTS:
        figures[f"80%, weight {weight:g}"] = with_fixed_weight(setting, noisy, weight)
    curves = {"chosen": curve, "random": [(0, figures["examples alone"]), *random_curve]}
    return {"figures": figures, "curves": curves, "labels": [list(example) for example in model.examples_]}


def mpnet_accuracy(labels, test):
    """Return the accuracy under the penalty that does best on the test rows, which flatters the peer."""
    texts, given = zip(*labels, strict=True)
    points, queries = peers.embedded(*texts), peers.embedded(*map(text_of, test.texts))
    heads = [
        LogisticRegression(C=each, class_weight=weights, max_iter=1000)
        for each in INVERSE_PENALTIES
        for weights in (None, "balanced")
    ]
    return 100 * max(head.fit(points, given).score(queries, test.labels) for head in heads)


@torch.enable_grad()
def setfit_accuracy(labels, test, steps, encoder):
    """SetFit has its default settings, but stops after `steps`. For 300 labels its default is thousands."""
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    texts, given = zip(*labels, strict=True)
    classes = sorted(set(given))
    data = Dataset.from_dict({"text": list(texts), "label": list(map(classes.index, given))})
    model = SetFitModel.from_pretrained(encoder)
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder, max_steps=steps, save_strategy="no", report_to="none", show_progress_bar=False
        )
        Trainer(model, arguments, train_dataset=data).train()
    answers = [classes[int(index)] for index in model.predict(list(map(text_of, test.texts)))]
    return 100 * float(np.mean(np.array(answers, object) == np.array(test.labels, object)))


@torch.enable_grad()
def lora_accuracy(labels, test, model_name, folder):
    """Train the stock `lora` config on the labels, as a file of them, and return the accuracy of the result."""
    folder.mkdir(exist_ok=True)
    rows = [json.dumps({"text": text, "label": label}) for text, label in labels]
    (folder / "labels.jsonl").write_text("\n".join(rows))
    settings = {
        "data.file": folder / "labels.jsonl",
        "model.base_model": model_name,
        "trainer.default_root_dir": folder,
    }
    trained = train(["--config=lora", "--keep=last", *(f"--{name}={value}" for name, value in settings.items())])
    model = AutoBatchICL.from_pretrained(trained, progress=False).fit(*zip(*labels, strict=True))
    return 100 * model.score(list(map(text_of, test.texts)), test.labels)


def paint(figure, results):
    axes = figure.subplots()
    calls = np.arange(0, BUDGET + 1, 25)
    for name, title in (("chosen", "learn_from, which also spends calls on a test"), ("random", "random rows")):
        curves = [np.interp(calls, *zip(*result["curves"][name], strict=True)) for result in results]
        axes.plot(calls, np.mean(curves, 0), label=title)
    by_mpnet = np.mean([result["figures"]["mpnet"] for result in results])
    axes.plot([BUDGET], [by_mpnet], "o", color="0.4", label="mpnet with logistic regression, on the chosen rows")
    axes.set(xlabel="calls to a teacher that is 90% right", ylabel="accuracy (%)")
    axes.legend(frameon=False, loc="lower center")


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--setfit-steps", type=int, help="also train SetFit for this many steps; -1 is its default")
    parser.add_argument("--setfit-encoder", default=peers.MPNET)
    parser.add_argument("--lora", action="store_true", help="also train an adapter on the same labels")
    parser.add_argument("--cache", type=Path, default=Path("runs/latents.sqlite"))
    parser.add_argument("--output", type=Path, default=Path("runs/teachers"))
    parser.add_argument("--plot", type=Path)
    flags = parser.parse_args()
    warnings.simplefilter("ignore")
    flags.output.mkdir(parents=True, exist_ok=True)
    model = AutoBatchICL.from_pretrained(flags.model, progress=False)
    results = {}
    for draw in range(flags.draws):
        for task in map(TaskData.load, flags.tasks):
            path = flags.output / f"{Path(flags.model).name}-{task.name}-{draw}.json"
            test = task.test.first(200)
            if path.exists():
                result = json.loads(path.read_text())
            else:
                with cached_latents(flags.cache):
                    result = measure(Setting(model, task, draw))
            if "mpnet" not in result["figures"]:
                result["figures"]["mpnet"] = mpnet_accuracy(result["labels"], test)
            setfit = f"SetFit, {Path(flags.setfit_encoder).name}, {flags.setfit_steps} steps"
            if flags.setfit_steps and setfit not in result["figures"]:
                result["figures"][setfit] = setfit_accuracy(
                    result["labels"], test, flags.setfit_steps, flags.setfit_encoder
                )
            if flags.lora and "lora" not in result["figures"]:
                result["figures"]["lora"] = lora_accuracy(result["labels"], test, flags.model, path.with_suffix(""))
            path.write_text(json.dumps(result))
            results[task.name, draw] = result
            print(task.name, draw, result["figures"], flush=True)
    table = pd.DataFrame({key: result["figures"] for key, result in results.items()}).T.groupby(level=0).mean()
    table.loc["mean"] = table.mean(skipna=False)
    print(table.round(1).to_string())
    drawing.draw(flags.plot, paint, list(results.values()))


if __name__ == "__main__":
    main()
