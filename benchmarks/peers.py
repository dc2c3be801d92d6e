"""Sentence encoders on the draws that `batchicl evaluate` uses: mpnet with logistic regression, and SetFit.

python -m pip install --requirement benchmarks/peers-requirements.txt
python benchmarks/peers.py TASK_FOLDER... --shots 2 8
"""

import argparse
import tempfile
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression

from batchicl.analysis.cells import Method, run_cell
from batchicl.analysis.report import Report
from batchicl.data.tasks import TaskData

MPNET = "sentence-transformers/all-mpnet-base-v2"
# The embeddings have unit length, so scikit-learn's default penalty would leave the probabilities almost flat.
INVERSE_PENALTY = 100


def joined(texts: list[dict[str, str]]) -> list[str]:
    return ["\n".join(text.values()) for text in texts]


def autocast() -> torch.autocast:
    """bfloat16 where batchicl would use it too."""
    features = torch.cpu.get_capabilities()
    return torch.autocast("cpu", enabled=bool(features.get("avx512_bf16") or features.get("amx_bf16")))


def mpnet_with_logistic_regression() -> Method:
    @cache
    def encoder():
        from sentence_transformers import SentenceTransformer

        return SentenceTransformer(MPNET)

    @cache  # all draws have the same test rows, so only the first one's time includes them
    def embedded(texts):
        with autocast():
            return encoder().encode(list(texts), convert_to_tensor=True).float().cpu().numpy()

    def embed(texts):
        return embedded(tuple(joined(texts)))

    def fit(task, examples):
        head = LogisticRegression(C=INVERSE_PENALTY, max_iter=1000).fit(embed(examples.texts), examples.labels)
        return lambda texts: head.predict_proba(embed(texts))

    return Method("mpnet_logistic", [MPNET, INVERSE_PENALTY], fit)


def setfit(body: str, steps: int) -> Method:
    """The package's defaults (one epoch over all pairs, 16 a batch), but for at most `steps` steps."""

    def fit(task, examples):
        from datasets import Dataset
        from setfit import SetFitModel, Trainer, TrainingArguments

        classes = sorted(set(examples.labels))
        data = Dataset.from_dict({"text": joined(examples.texts), "label": list(map(classes.index, examples.labels))})
        sizes = np.unique(data["label"], return_counts=True)[1]
        unlike_pairs = (sizes.sum() ** 2 - (sizes**2).sum()) // 2
        one_epoch = -(-2 * max(unlike_pairs, (sizes * (sizes + 1) // 2).sum()) // 16)
        model = SetFitModel.from_pretrained(body, head_params={"C": INVERSE_PENALTY, "max_iter": 1000})
        with tempfile.TemporaryDirectory() as folder:
            arguments = TrainingArguments(
                folder,
                max_steps=int(min(steps, one_epoch)),
                save_strategy="no",
                report_to="none",
                show_progress_bar=False,
            )
            trainer = Trainer(model, arguments, train_dataset=data)
            model.model_body.forward = autocast()(model.model_body.forward)
            trainer.train()
        return lambda texts: np.asarray(model.predict_proba(joined(texts), as_numpy=True))

    return Method("setfit", ["setfit", body, steps, INVERSE_PENALTY], fit)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+")
    parser.add_argument(
        "--methods", nargs="+", choices=["mpnet_logistic", "setfit"], default=["mpnet_logistic", "setfit"]
    )
    parser.add_argument("--shots", type=int, nargs="+", default=[8])
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--setfit-body", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--setfit-steps", type=int, default=60)
    parser.add_argument("--output", type=Path, default=Path("runs/peers"))
    flags = parser.parse_args()
    methods = [mpnet_with_logistic_regression(), setfit(flags.setfit_body, flags.setfit_steps)]
    plan = product(map(TaskData.load, flags.tasks), flags.shots, range(flags.draws), methods)
    cells = [
        run_cell(m, task, shots, draw, flags.rows, flags.output)
        for task, shots, draw, m in plan
        if m.name in flags.methods
    ]
    report = Report(cells, about=vars(flags) | {"output": str(flags.output)})
    report.save(flags.output)
    print(report.table())


if __name__ == "__main__":
    main()
