"""This benchmark counts how many of 32 rows from `suggest(like=)` are of a class that is rare in a large file.

python benchmarks/rare.py TASK_FOLDER... --filler TEXT_FILE...

Each draw takes two examples a class, and hides 100 rows of one class among 500 times as many. The task's other classes
are in the file too, so the filler should be of other tasks. Successive draws look for different classes.
"""

import argparse
import random
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
from peers import joined

from batchicl import AutoBatchICL
from batchicl.data.rows import Rows
from batchicl.data.tasks import TaskData

SHOTS, SUGGESTIONS = 2, 32
CLASS_ROWS, ONE_IN = 100, 500


def trials(model: AutoBatchICL, task: TaskData, filler: list[str], draws: int) -> Iterator[dict[str, Any]]:
    """Search once for each draw, among the classes that have enough rows."""
    rows = Rows.join([task.test, task.train])
    classes = [label for label in rows.classes() if rows.labels.count(label) >= CLASS_ROWS + SHOTS]
    random.Random(task.name).shuffle(classes)
    for draw in range(draws):
        wanted = classes[draw % len(classes)]
        examples = task.draw(SHOTS, draw)
        own = [at for at, label in enumerate(rows.labels) if label == wanted][:CLASS_ROWS]
        others = [at for at, label in enumerate(rows.labels) if label != wanted]
        texts = [*joined(rows.take([*own, *others]).texts), *filler][: ONE_IN * CLASS_ROWS]
        model.fit(joined(examples.texts), examples.labels, instruction=task.instruction)
        start = time.process_time()
        picks = model.suggest(texts, SUGGESTIONS, like=wanted)
        yield {
            "task": task.name,
            "class": wanted,
            "rows": len(texts),
            "found": sum(row < len(own) for row in picks),
            "other classes": sum(len(own) <= row < len(own) + len(others) for row in picks),
            "CPU seconds": round(time.process_time() - start),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+")
    parser.add_argument("--filler", type=Path, nargs="+", required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--draws", type=int, default=3)
    flags = parser.parse_args()
    warnings.simplefilter("ignore")
    filler = [line for path in flags.filler for line in path.read_text(encoding="utf-8").splitlines()]
    model = AutoBatchICL.from_pretrained(flags.model, progress=False)
    results = []
    for task in map(TaskData.load, flags.tasks):
        for result in trials(model, task, filler, flags.draws):
            print(result, flush=True)
            results.append(result)
    table = pd.DataFrame(results).groupby("task").mean(numeric_only=True)
    table.loc["mean"] = table.mean()
    print(table.round(1).to_string())


if __name__ == "__main__":
    main()
