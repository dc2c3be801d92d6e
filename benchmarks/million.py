"""The whole way, from 50 labels and a CSV of a million short rows to a summary, through the commands.

python benchmarks/million.py DATA/eval/trec DATA/bulk/report/trec.txt

Each row is one of the texts, with a word of any text put in at a random place, so few rows repeat.
"""

import argparse
import random
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
from peers import joined

from batchicl.data.tasks import TaskData
from batchicl.options import DEFAULT_MODEL

COMMANDS = [
    "distill --model {model} --examples labels.csv --input big.csv --save student --no-disk-cache",
    "predict --model student --input big.csv --output out.csv",
    "summarise out.csv --report summary.html",
]
# A child's peak memory starts at its parent's, so each command runs under a small process.
PEAK = (
    "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True, stdout=2); print(r.getrusage(-1)[2])"
)


def make_rows(texts, count):
    chance, texts = random.Random(0), [text.split() for text in texts]
    words = sorted({word for text in texts for word in text})
    for text in chance.choices(texts, k=count):
        at = chance.randint(1, len(text))
        yield " ".join([*text[:at], chance.choice(words), *text[at:]])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task")
    parser.add_argument("texts", type=Path, help="unlabelled, one a line")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rows", type=int, default=10**6)
    flags = parser.parse_args()
    task = TaskData.load(flags.task)
    labels, test = task.train.first(50), task.test
    with tempfile.TemporaryDirectory() as name:
        folder, rows = Path(name), pd.Series(make_rows(flags.texts.read_text().splitlines(), flags.rows), name="text")
        rows.to_csv(folder / "big.csv", index_label="id")
        pd.DataFrame({"text": joined(labels.texts), "label": labels.labels}).to_csv(folder / "labels.csv", index=False)
        print(f"{rows.duplicated().mean():.1%} of the rows are repeats.")
        for command in (each.format(model=shlex.quote(flags.model)) for each in COMMANDS):
            start, program = time.perf_counter(), [sys.executable, "-m", "batchicl", *shlex.split(command)]
            peak = int(subprocess.check_output([sys.executable, "-c", PEAK, *program], cwd=folder)) / 2**20
            print(f"{(time.perf_counter() - start) / 60:.1f} minutes, {peak:.2f} GB: batchicl {command}", flush=True)

        from batchicl import Student

        answers = Student.from_pretrained(folder / "student").predict(joined(test.texts))
        print(f"The student's accuracy on the task's test rows is {(answers == test.labels).mean():.1%}.")


if __name__ == "__main__":
    main()
