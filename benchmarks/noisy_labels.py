"""Which of a teacher's labels should the reader believe? A trained network, against fixed weights and the shipped rule.

python benchmarks/noisy_labels.py TUNING_TASK_FOLDER... --model HuggingFaceTB/SmolLM2-135M

The network gives each of a teacher's labels a weight. It starts as the shipped rule, and is trained through the
reader's whole head, on episodes of up to 300 labels of which up to 30% are wrong. It is judged on tasks that were left
out of its training.
"""

import argparse
import math
import random
import warnings
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import torch
from latent_cache import cached_latents
from simulated_teacher import Setting
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, one_hot

from batchicl import AutoBatchICL
from batchicl.aggregators.reader import doubtful
from batchicl.aggregators.reader.ensemble import ProbeEnsemble
from batchicl.aggregators.reader.features import BROAD, Features, LabelledFeatures
from batchicl.aggregators.reader.views import LabelLogProbView, RidgeView
from batchicl.data.tasks import TaskData

# The network sees each label's lead under the rule's own judge, under a smoother probe, and in the LM's opinion.
JUDGES = [doubtful.JUDGE, RidgeView(BROAD, penalty=10.0), LabelLogProbView(all_tokens=True)]
INPUTS = 4 * len(JUDGES) + 3
ROUND_ROWS = 75
# The loss is that of the best of these inverse temperatures, so that it rewards accuracy rather than calibration.
SCALES = (0.5, 0.7, 1.0, 1.4, 2.0, 2.8, 4.0)


class Episode(NamedTuple):
    bank: "Bank"
    examples: LabelledFeatures
    inputs: Tensor  # [examples, inputs]
    leads: Tensor  # [examples]
    is_right: Tensor  # [examples]


class Bank:
    """One task's features, from which episodes are drawn with no further pass of the LM."""

    def __init__(self, setting):
        predictor = setting.model.predictor_
        self.reader = predictor.aggregator
        self.own = self.reader.labelled_features(predictor.state)
        classes = list(predictor.task.classes)

        def read(rows):
            rows = rows.take(row for row, label in enumerate(rows.labels) if label in classes)
            shown = map(predictor.task.shown, predictor.task.read_texts(rows.texts))
            features = predictor.state.featuriser.of_texts(
                predictor.lm, list(map(predictor.support.shared.without, shown))
            )
            return features, torch.tensor(list(map(classes.index, rows.labels)))

        self.file, self.truth = read(setting.file)
        self.test, self.test_truth = read(setting.test)
        self.logits = predictor.state.head.logits(self.file)

    def episode(self, chance, accuracy, size):
        """Have a teacher label the rows with the smallest margins, in rounds. It errs on the likeliest wrong class."""
        likeliest_wrong = self.logits.scatter(1, self.truth[:, None], -torch.inf).argmax(1)
        is_right = torch.tensor([chance.random() < accuracy for _ in self.truth])
        labels = torch.where(is_right, self.truth, likeliest_wrong)
        open_rows = torch.tensor(chance.sample(range(len(labels)), int(0.9 * len(labels))))
        asked = open_rows[:0]
        while len(asked) < size:
            probes, _ = ProbeEnsemble.fit([doubtful.JUDGE], self._with_rows(asked, labels))
            best, second = probes.score(self.file[open_rows])[..., 0].topk(2).values.T
            open_rows = open_rows[(best - second).argsort()]
            asked, open_rows = torch.cat([asked, open_rows[:ROUND_ROWS]]), open_rows[ROUND_ROWS:]

        # A head takes its examples in class-balanced order.
        examples = self._with_rows(asked, labels)
        order = (examples.targets[:, None] == examples.targets).tril(-1).sum(1).argsort(stable=True)
        is_right = torch.cat([torch.ones(len(self.own.targets), dtype=torch.bool), is_right[asked]])
        examples = examples.take(order)
        return Episode(self, examples, *_inputs(examples), is_right[order])

    def _with_rows(self, rows, labels):
        features = Features.join([self.own.features, self.file[rows]])
        targets = torch.cat([self.own.targets, labels[rows]])
        taught = torch.arange(len(targets)) >= len(self.own.targets)
        return self.own._replace(features=features, targets=targets, weights=torch.ones(len(targets)), taught=taught)


def _inputs(examples):
    """Return the network's inputs [examples, inputs], and the labels' leads under the rule's judge."""
    _, scores = ProbeEnsemble.fit(JUDGES, examples)
    leads = torch.stack([doubtful.lead_of_labels(each, examples.targets) for each in scores.unbind(-1)], 1)
    own_scores = scores[torch.arange(len(scores)), examples.targets]
    classes = scores.shape[1]
    class_share = one_hot(examples.targets, classes).float().mean(0)[examples.targets]
    agreement = [3 * ((leads[mask] > 0).float().mean(0) - 0.6) for mask in (examples.taught, ~examples.taught)]
    sizes = torch.tensor([math.log(classes) - 1.5, math.log(len(scores) / classes) - 3])
    of_task = torch.cat([*agreement, sizes]).expand(len(scores), -1)
    of_label = torch.column_stack([leads, own_scores, (classes * class_share).log()]).asinh()
    return torch.cat([of_label, of_task], 1), leads[:, 0]


class Weigher(nn.Module):
    """The network shifts the log-odds of the rule's belief in each label, and scales the weight that results."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(INPUTS, 16), nn.Tanh(), nn.Linear(16, 2))
        for weight in self.layers[-1].parameters():
            nn.init.zeros_(weight)

    def forward(self, episode):
        shift, scale = self.layers(episode.inputs).T
        belief = (doubtful.STEEPNESS * (episode.leads + doubtful.DOUBTFUL_LAG) + 3 * shift).sigmoid()
        most = (scale + math.log(doubtful.TAUGHT_WEIGHT / (1 - doubtful.TAUGHT_WEIGHT))).sigmoid()
        return most * (belief + doubtful.LEAST_SHARE)


def held_out_logits(episode, weights):
    examples = episode.examples
    weighed = examples._replace(weights=torch.where(examples.taught, weights, 1.0), taught=None)
    return episode.bank.reader.fit_head(weighed)[0].logits(episode.bank.test)


@torch.enable_grad()
def train(episodes, steps, chance):
    torch.manual_seed(0)
    weigher = Weigher()
    optimiser = torch.optim.AdamW(weigher.parameters(), lr=1e-2, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.02, steps)
    for _ in range(steps):
        episode = chance.choice(episodes)
        logits = held_out_logits(episode, weigher(episode))
        loss = torch.stack([cross_entropy(scale * logits, episode.bank.test_truth) for scale in SCALES]).min()
        optimiser.zero_grad()
        loss.backward(inputs=list(weigher.parameters()))
        nn.utils.clip_grad_norm_(weigher.parameters(), 0.3)
        optimiser.step()
        schedule.step()
    return weigher


def judge(episode, weigher):
    """Return the accuracy under each way to weigh the episode's labels."""
    least = doubtful.LEAST_SHARE
    weights = {
        "weight 1": torch.tensor(1.0),
        "weight 0.3": torch.tensor(0.3),
        "the rule": doubtful.weigh_taught(episode.examples).weights,
        "the network": weigher(episode),
        "knowing the wrong ones": episode.is_right.float().clamp_min(least),
    }
    truth = episode.bank.test_truth
    return {
        name: 100 * float((held_out_logits(episode, each).argmax(1) == truth).float().mean())
        for name, each in weights.items()
    }


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--folds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--cache", type=Path, default=Path("runs/latents.sqlite"))
    flags = parser.parse_args()
    warnings.simplefilter("ignore")
    model = AutoBatchICL.from_pretrained(flags.model, progress=False)
    with cached_latents(flags.cache):
        banks = {task.name: Bank(Setting(model, task, draw=0)) for task in map(TaskData.load, flags.tasks)}

    chance = random.Random(0)
    recipes = [(1.0, 225), (0.9, 150), (0.9, 300), (0.8, 75), (0.8, 150), (0.8, 225), (0.8, 300), (0.7, 225)]
    episodes = {name: [bank.episode(chance, *recipe) for recipe in recipes] for name, bank in banks.items()}
    results = []
    for fold in range(flags.folds):
        held = list(banks)[fold :: flags.folds]
        weigher = train([each for name in banks if name not in held for each in episodes[name]], flags.steps, chance)
        for name in held:
            for accuracy in (0.8, 0.8, 0.8, 1.0):
                figures = judge(banks[name].episode(chance, accuracy, 300), weigher)
                results.append({"task": name, "teacher": accuracy, **figures})
    table = pd.DataFrame(results)
    print(table.groupby(["teacher", "task"]).mean().round(1).to_string())
    print(table.drop(columns="task").groupby("teacher").mean().round(1).to_string())
    difference = (table["the network"] - table["the rule"]).groupby([table.teacher, table.task]).mean()
    print(
        "The standard error over tasks of the network's lead over the rule:",
        difference.groupby(level=0).sem().round(2).to_dict(),
    )


if __name__ == "__main__":
    main()
