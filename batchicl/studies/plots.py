"""The painters of the studies' plots. `drawing.draw` gives each a blank figure, and saves what it paints."""

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# These sizes only set how the plots look, and are rough choices.
# A plot of examples shows at most this many.
MAX_BARS = 15
# An example's caption is shortened to this many characters.
MAX_CAPTION_CHARACTERS = 64
# A task's bars together fill this share of the space between two tasks.
BAR_GROUP_WIDTH = 0.85
# An axis in per cent ends here, which leaves room for the figure above a full bar.
PERCENT_AXIS_TOP = 105

# These are the measures that are plotted, with their axes' labels.
_AXIS_LABELS = {
    "accuracy": "accuracy (%)",
    "scope_auroc": "off-topic AUROC (%)",
    "micro_f1": "micro-F1 (%)",
    "exact_match": "exact match (%)",
    "span_f1": "span F1 (%)",
    "bleu": "BLEU",
}
# These measures belong to classification, where the shots count the examples of each class.
_SINGLE_LABEL_MEASURES = ("accuracy", "scope_auroc")


def scores(figure: "Figure", rows: Sequence[dict[str, Any]]) -> None:
    """Paint a report's rows, with a panel for each measure and number of shots."""
    from matplotlib.patches import Patch

    methods = list(dict.fromkeys(row["method"] for row in rows))
    panels = []
    for measure in _AXIS_LABELS:
        for shot_count in sorted({row["shots"] for row in rows}):
            panel_rows = [row for row in rows if row["shots"] == shot_count and measure in row]
            if panel_rows:
                panels.append((measure, panel_rows))

    most_bars = max(len(panel_rows) for _, panel_rows in panels)
    figure.set_size_inches(max(7, 2.5 + 0.25 * most_bars), 3.2 * len(panels))
    column_of_axes = figure.subplots(len(panels), squeeze=False)[:, 0]
    for axes, (measure, panel_rows) in zip(column_of_axes, panels, strict=True):
        _score_panel(axes, measure, panel_rows, methods)
    handles = [Patch(color=f"C{index}", label=method) for index, method in enumerate(methods)]
    figure.legend(handles=handles, loc="outside right upper")


def _score_panel(axes: "Axes", measure: str, rows: list[dict[str, Any]], methods: list[str]) -> None:
    """Paint one measure at one number of shots, with a group of bars for each task and a colour for each method."""
    tasks = list(dict.fromkeys(row["task"] for row in rows))
    bar_width = BAR_GROUP_WIDTH / len(methods)
    for row in rows:
        method = methods.index(row["method"])
        offset = (method - (len(methods) - 1) / 2) * bar_width
        centre = tasks.index(row["task"]) + offset
        bars = axes.bar(
            centre, row[measure], bar_width, yerr=row.get(f"{measure}_sd"), color=f"C{method}", ecolor="0.25"
        )
        axes.bar_label(bars, fmt="%.0f", fontsize=7)
    axes.set_xticks(range(len(tasks)), tasks)
    axes.set_ylabel(_AXIS_LABELS[measure])
    axes.set_ylim(0, None if measure == "bleu" else PERCENT_AXIS_TOP)

    title = f"{rows[0]['shots']} examples"
    if measure in _SINGLE_LABEL_MEASURES:
        title += " a class"
    if any(f"{measure}_sd" in row for row in rows):
        title += "; whiskers: standard deviation over draws"
    axes.set_title(title, fontsize=10, loc="left")


def uncertainty(figure: "Figure", result: dict[str, np.ndarray]) -> None:
    """Paint each text's mutual information against its expected entropy."""
    axes = figure.subplots()
    axes.scatter(result["expected_entropy"], result["mutual_information"], s=16, alpha=0.6)
    axes.update_datalim([(0, 0)])  # the margins scale with the data's range, which may be tiny
    axes.autoscale_view()
    axes.set(xlabel="expected entropy (nats): unclear on any resample", xlim=(0, None), ylim=(0, None))
    axes.set(ylabel="mutual information (nats): resamples disagree", title="A point for each text")


def examples(figure: "Figure", captions: Sequence[str], values: np.ndarray, measure: str) -> None:
    """Paint a bar for each of the examples with the largest values, of either sign."""
    largest = np.argsort(-np.abs(np.nan_to_num(values)))[:MAX_BARS]
    shown = largest[np.argsort(values[largest])]
    colours = ["C0" if value >= 0 else "C1" for value in values[shown]]
    labels = [textwrap.shorten(captions[at], MAX_CAPTION_CHARACTERS, placeholder="...") for at in shown]
    figure.set_size_inches(10, 1.2 + 0.27 * len(shown))
    axes = figure.subplots()
    axes.barh(range(len(shown)), values[shown], color=colours)
    axes.set_yticks(range(len(shown)), labels, size=8)
    axes.set_xlabel(measure)


def meta_gradients(figure: "Figure", result: dict[str, np.ndarray]) -> None:
    """Paint the relative length of each example's meta-gradient by block, averaged over the texts."""
    axes = figure.subplots()
    norms = result["relative_norm"].mean(0)  # [examples, layers]
    example_lines = axes.plot(result["layer"], norms.T, color="0.75", linewidth=0.8)
    example_lines[0].set_label("one example")
    axes.plot(result["layer"], norms.mean(0), label="mean over examples")
    axes.set(xlabel="block", ylabel="length of the meta-gradient / length of the latent", ylim=(0, None))
    axes.legend()


def layer_sweep(figure: "Figure", result: dict[str, np.ndarray]) -> None:
    """Paint the accuracy at each block, above that block's best induction score."""
    upper, lower = figure.subplots(2, sharex=True)
    upper.plot(result["layer"], result["accuracy"], marker=".")
    upper.set(ylabel="accuracy of mean (%)")
    lower.bar(result["layer"], result["induction"], color="C1")
    lower.set(xlabel="block", ylabel="best induction score", ylim=(0, 1))


def shots(figure: "Figure", result: dict[str, Any], goal: float) -> None:
    """Paint the agreement between draws, above the accuracy, by the number of examples."""
    curve = result["curve"]
    upper, lower = figure.subplots(2, sharex=True)
    upper.plot(curve["examples"], 100 * np.array(curve["agreement"]), marker=".")
    upper.axhline(100 * goal, color="0.5", linestyle=":", label="goal")
    upper.set(ylabel="draws agree (% of rows)", title=result["task"])
    lower.plot(curve["examples"], curve["accuracy"], marker=".")
    lower.set(xlabel="examples in all", ylabel="accuracy (%)", xscale="log")
    lower.set_xticks(curve["examples"], map(str, curve["examples"]))
    lower.minorticks_off()
    if result["stable"]:
        upper.axvline(result["stable"], color="C1", label=f"stable: {result['stable']}")
    upper.legend()
    if result["knee"]:
        lower.axvline(result["knee"], color="C1", label=f"knee: {result['knee']}")
        lower.legend()
