"""`mean` with 12 examples against the zero-shot prompt, on classification and generation tasks.

python benchmarks/accuracy.py TASK_FOLDER...
"""

import argparse
from pathlib import Path

import numpy as np
import sacrebleu

from batchicl import AutoBatchICL
from batchicl.aggregators import MeanAggregator
from batchicl.data.tasks import TaskData
from batchicl.studies.baselines import ZeroShot

EXAMPLES = 12


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", type=Path, nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M")
    parser.add_argument("--rows", type=int, default=100)
    flags = parser.parse_args()
    loaded = AutoBatchICL.from_pretrained(flags.model, progress=False)
    for task in map(TaskData.load, flags.tasks):
        generation = not task.kind.has_classes
        examples = task.draw(EXAMPLES if generation else EXAMPLES // len(set(task.train.labels)), seed=0)
        test = task.test.first(flags.rows)
        methods = {"zero-shot": ZeroShot(), "mean": MeanAggregator()}
        if generation:
            methods["mean, every_step=False"] = MeanAggregator(every_step=False)
        for name, aggregator in methods.items():
            model = loaded.with_aggregator(aggregator)
            model.fit(examples.texts, examples.labels, **task.fit_options)
            answers = model.generate(test.texts, 64) if generation else model.predict(test.texts)
            line = f"{task.name}, {name}: {100 * np.mean(np.array(answers) == np.array(test.labels)):.0f}% exact"
            if generation:
                line += f", BLEU {sacrebleu.corpus_bleu(answers, [test.labels]).score:.1f}, such as {answers[:2]}"
            print(line, flush=True)


if __name__ == "__main__":
    main()
