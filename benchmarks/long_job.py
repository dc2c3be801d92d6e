"""Time and peak memory of `batchicl predict` as the input grows, with a tiny random model so that the rest shows.

python benchmarks/long_job.py
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
from speed import synthetic


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--format", choices=["csv", "parquet"], default="csv")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, model, task = Path(name), synthetic.model("tiny", "float32"), synthetic.task("trec")
        for part in (model.lm, model.tokenizer):
            part.save_pretrained(folder / "model")
        examples = task.draw(2, 0)
        pd.DataFrame(examples.texts).assign(label=examples.labels).to_csv(folder / "examples.csv")
        source, output = (folder / f"{stem}.{flags.format}" for stem in ("input", "output"))
        files = ["--model", folder / "model", "--examples", folder / "examples.csv", "--input", source]
        for count in flags.rows:
            rows = pd.DataFrame(task.test.texts).sample(count, replace=True, random_state=0)
            rows["text"] += [f" {number}" for number in range(count)]  # so that no cache can help
            getattr(rows.assign(notes="n" * 200), f"to_{flags.format}")(source)
            start = time.perf_counter()
            job = subprocess.Popen([sys.executable, "-m", "batchicl", "predict", "--quiet", *files, "--output", output])
            _, status, usage = os.wait4(job.pid, 0)
            if status:
                sys.exit("The job failed.")
            megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
            seconds, busy = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
            print(f"{count:,} rows: {seconds:.0f} s ({busy:.0f} s of CPU), peak {megabytes:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
