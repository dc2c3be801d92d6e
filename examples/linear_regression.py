"""Linear regression in context (Garg et al., 2022; Ding et al., 2024): why the reader has a prefix-LM mask.

Each layer of linear attention updates a coefficient for every example: a <- a + STEP (y - M a), and the answer for x is
x . (X^T a). M holds the products of the examples that the mask lets see each other.

python examples/linear_regression.py [PLOT]
"""

import sys

import numpy as np
from matplotlib.figure import Figure

WIDTH, EXAMPLES, STEP, LAYERS = 16, 40, 0.04, 400


def sample(seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    chance = np.random.default_rng(seed)
    inputs = chance.uniform(-1, 1, (EXAMPLES, WIDTH))
    return inputs, inputs @ chance.normal(size=WIDTH)


def coef(inputs: np.ndarray, targets: np.ndarray, causal: bool) -> np.ndarray:
    """[layers, width] The linear function that the model applies to a query after each layer."""
    products = np.tril(inputs @ inputs.T) if causal else inputs @ inputs.T
    coefficients, result = np.zeros(len(inputs)), []
    for _ in range(LAYERS):
        coefficients = coefficients + STEP * (targets - products @ coefficients)
        result.append(inputs.T @ coefficients)
    return np.array(result)


def mean_of_one_shot(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Each example alone takes one step, N times as long, and the results are averaged."""
    return np.mean([len(inputs) * coef(x[None], y[None], False)[0] for x, y in zip(inputs, targets, strict=True)], 0)


def main(plot: str = "linear_regression.png") -> None:
    inputs, targets = sample()
    best = np.linalg.lstsq(inputs, targets)[0]
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for causal, name in enumerate(("prefix mask", "causal mask")):
        orders = [np.random.default_rng(seed).permutation(EXAMPLES) for seed in range(5)]
        gaps = np.array([np.linalg.norm(coef(inputs[o], targets[o], bool(causal)) - best, axis=1) for o in orders])
        axes.loglog(range(1, LAYERS + 1), gaps.T, color=f"C{causal}", linewidth=1)[0].set_label(f"{name}, five orders")
        print(f"{name}: {gaps[:, -1].min():.1e} to {gaps[:, -1].max():.1e} from least squares, over five orders")
    axes.plot(1, np.linalg.norm(mean_of_one_shot(inputs, targets) - best), "ko", label="mean of 1-shot steps")
    axes.set(xlabel="layers", ylabel="distance from the least-squares slopes")
    axes.legend(frameon=False)
    figure.savefig(plot, dpi=120)


if __name__ == "__main__":
    main(*sys.argv[1:])
