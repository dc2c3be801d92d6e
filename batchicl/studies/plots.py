"""The painters of the analyses' plots, for `drawing.draw`."""

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_BARS = 15
_MEASURES = {
    "accuracy": "accuracy (%)",
    "scope_auroc": "off-topic AUROC (%)",
    "micro_f1": "micro-F1 (%)",
    "exact_match": "exact match (%)",
    "span_f1": "span F1 (%)",
    "bleu": "BLEU",
}


def scores(figure: "Figure", rows: Sequence[dict[str, Any]]) -> None:
    """A panel for each measure and number of shots, with a group of bars for each task."""
    from matplotlib.patches import Patch

    methods = list(dict.fromkeys(row["method"] for row in rows))
    panels = {
        (name, shots): panel
        for name in _MEASURES
        for shots in sorted({row["shots"] for row in rows})
        if (panel := [row for row in rows if row["shots"] == shots and name in row])
    }
    width = max(7, 2.5 + 0.25 * max(map(len, panels.values())))
    figure.set_size_inches(width, 3.2 * len(panels))
    for axes, ((name, shots), panel) in zip(
        figure.subplots(len(panels), squeeze=False)[:, 0], panels.items(), strict=True
    ):
        tasks = list(dict.fromkeys(row["task"] for row in panel))
        bar = 0.85 / len(methods)
        for row in panel:
            method = methods.index(row["method"])
            place = tasks.index(row["task"]) + (method - (len(methods) - 1) / 2) * bar
            bars = axes.bar(place, row[name], bar, yerr=row.get(f"{name}_sd"), color=f"C{method}", ecolor="0.25")
            axes.bar_label(bars, fmt="%.0f", fontsize=7)
        axes.set_xticks(range(len(tasks)), tasks)
        axes.set_ylabel(_MEASURES[name])
        axes.set_ylim(0, None if name == "bleu" else 105)
        whiskers = "; whiskers: standard deviation over draws" if any(f"{name}_sd" in row for row in panel) else ""
        axes.set_title(
            f"{shots} examples{(' a class' if name in ('accuracy', 'scope_auroc') else '')}{whiskers}",
            fontsize=10,
            loc="left",
        )
    handles = [Patch(color=f"C{index}", label=method) for index, method in enumerate(methods)]
    figure.legend(handles=handles, loc="outside right upper")


def uncertainty(figure: "Figure", result: dict[str, np.ndarray]) -> None:
    axes = figure.subplots()
    axes.scatter(result["expected_entropy"], result["mutual_information"], s=16, alpha=0.6)
    axes.update_datalim([(0, 0)])  # the margins scale with the data's range, which may be tiny
    axes.autoscale_view()
    axes.set(xlabel="expected entropy (nats): unclear on any resample", xlim=(0, None), ylim=(0, None))
    axes.set(ylabel="mutual information (nats): resamples disagree", title="A point for each text")


def examples(figure: "Figure", captions: Sequence[str], values: np.ndarray, measure: str) -> None:
    """The examples with the largest values, of either sign."""
    largest = np.argsort(-np.abs(np.nan_to_num(values)))[:MAX_BARS]
    shown = largest[np.argsort(values[largest])]
    figure.set_size_inches(10, 1.2 + 0.27 * len(shown))
    axes = figure.subplots()
    axes.barh(range(len(shown)), values[shown], color=["C0" if value >= 0 else "C1" for value in values[shown]])
    axes.set_yticks(range(len(shown)), [textwrap.shorten(captions[at], 64, placeholder="...") for at in shown], size=8)
    axes.set_xlabel(measure)


def meta_gradients(figure: "Figure", result: dict[str, np.ndarray]) -> None:
    axes = figure.subplots()
    norms = result["relative_norm"].mean(0)
    axes.plot(result["layer"], norms.T, color="0.75", linewidth=0.8)[0].set_label("one example")
    axes.plot(result["layer"], norms.mean(0), label="mean over examples")
    axes.set(xlabel="block", ylabel="length of the meta-gradient / length of the latent", ylim=(0, None))
    axes.legend()


def layer_sweep(figure: "Figure", result: dict[str, np.ndarray]) -> None:
    upper, lower = figure.subplots(2, sharex=True)
    upper.plot(result["layer"], result["accuracy"], marker=".")
    upper.set(ylabel="accuracy of mean (%)")
    lower.bar(result["layer"], result["induction"], color="C1")
    lower.set(xlabel="block", ylabel="best induction score", ylim=(0, 1))


def shots(figure: "Figure", result: dict[str, Any], goal: float) -> None:
    curve = result["curve"]
    (upper, lower) = figure.subplots(2, sharex=True)
    upper.plot(curve["examples"], 100 * np.array(curve["agreement"]), marker=".")
    upper.axhline(100 * goal, color="0.5", linestyle=":", label="goal")
    upper.set(ylabel="draws agree (% of rows)", title=result["task"])
    lower.plot(curve["examples"], curve["accuracy"], marker=".")
    lower.set(xlabel="examples in all", ylabel="accuracy (%)", xscale="log")
    lower.set_xticks(curve["examples"], map(str, curve["examples"]))
    lower.minorticks_off()
    for axes, name in ((upper, "stable"), (lower, "knee")):
        if result[name]:
            axes.axvline(result[name], color="C1", label=f"{name}: {result[name]}")
        if result[name] or axes is upper:
            axes.legend()
