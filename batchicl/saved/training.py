"""What a saved model tells of the run that trained it."""

from dataclasses import dataclass

from tabulate import tabulate

from batchicl.format.folder import TRAINED_ROWS, SavedFolder
from batchicl.format.schema import TrainingRecord


@dataclass(frozen=True)
class Training:
    figures: TrainingRecord | None = None
    """There are none unless the model has the very weights that were measured."""
    rows: frozenset[str] = frozenset()
    """Digests of the texts that were trained on. They can confirm a guess at a text, so they go where examples go."""


def training_of(saved: SavedFolder) -> Training:
    rows = frozenset(saved.json(TRAINED_ROWS, list[str]) if saved.has(TRAINED_ROWS) else ())
    return Training(saved.config.training, rows)


def table(figures: TrainingRecord) -> str:
    """Markdown."""
    rows = []
    for name, before, after, margin in figures.measures:
        places = 3 if name.endswith("loss") else 1
        rows.append([name, *(f"{x:.{places}f}" for x in (before, after)), f"{after - before:+.{places}f}"])
        rows[-1].append(f"±{margin:.{places}f}")
    titles = [figures.measured_on, "before", "after", "change", "margin of error"]
    kept = "The trained weights were kept." if figures.kept else "The weights from before training were kept."
    minutes = f"The run took {figures.minutes:.1f} minutes."
    return f"{tabulate(rows, titles, 'github', disable_numparse=True)}\n\n{minutes} {kept}"
