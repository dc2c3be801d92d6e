"""Calibrates the spectral rule on some tasks and tests it on others; and checks its bound on Gaussian data.

python benchmarks/shots.py --calibrate TASK_FOLDER... --test TASK_FOLDER...
"""

import argparse

import numpy as np
import pandas as pd

from batchicl import AutoBatchICL
from batchicl.analysis import shots_needed
from batchicl.studies import spectral

SHOTS = (1, 2, 3, 4, 6, 8, 12, 16, 24)
XI, TRIALS = 0.1, 100


def simulate() -> None:
    chance = np.random.default_rng(0)
    for name, variances in (("equal", np.ones(16)), ("1 to 2", np.linspace(1, 2, 16))):

        def sample(size: int, variances: np.ndarray = variances) -> np.ndarray:
            return chance.normal(size=(size, len(variances))) * variances**0.5

        rules = [spectral.two_stage(sample(25_600), XI) for _ in range(TRIALS)]
        feasible = [rule for rule in rules if rule["bound"]]
        line = f"Gaussian, 16 dimensions, variances {name}: {len(feasible)} of {TRIALS} feasible"
        if feasible:
            failures = sum(spectral.spectrum(sample(r["bound"]))[0] + r["rho"] < r["delta"] for r in feasible)
            delta = np.median([rule["delta"] for rule in feasible])
            enough = next(
                size
                for size in range(16, 1000)
                if np.mean([spectral.spectrum(sample(size))[0] < delta for _ in range(TRIALS)]) <= XI
            )
            line += (
                f", {failures} failed; median bound {np.median([r['bound'] for r in feasible]):,.0f}; {enough} would do"
            )
        print(line, flush=True)


def measure(tasks: list[str], model: AutoBatchICL) -> pd.DataFrame:
    rows = []
    for task in tasks:
        result = shots_needed(task, model, "reader:zero_shot", shots=SHOTS, draws=4)
        classes = result["curve"]["examples"][0]
        rows.append(
            {name: result[name] for name in ("task", "stable", "knee")} | {"classes": classes} | result["spectral"]
        )
        print(result, flush=True)
    return pd.DataFrame(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calibrate", nargs="+")
    parser.add_argument("--test", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    flags = parser.parse_args()
    simulate()
    if not (flags.calibrate and flags.test):
        return
    model = AutoBatchICL.from_pretrained(flags.model, progress=False)
    known, new = measure(flags.calibrate, model), measure(flags.test, model)
    scale, constant, a_class = (
        values.median() for values in (known.knee / known.raw, known.knee, known.knee / known.classes)
    )
    print(f"SCALE = {scale:.5f}; the constant is {constant}, or {a_class} a class")
    pseudo_labels = {"spectral": scale * new.raw, "constant": constant, "constant a class": a_class * new.classes}
    ratios = pd.DataFrame({name: guess / new.knee for name, guess in pseudo_labels.items()})
    print(pd.concat([new[["task", "stable", "knee"]], ratios], axis=1).round(2).to_markdown(index=False))
    print("Typical factor of error:", np.exp(np.log(ratios).abs().mean()).round(2).to_dict())


if __name__ == "__main__":
    main()
