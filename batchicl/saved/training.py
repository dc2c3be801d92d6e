"""What a saved model tells of the run that trained it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tabulate import tabulate

from batchicl.fingerprint import digest_of
from batchicl.format.folder import TRAINED_ROWS, SavedFolder

# Enough that a chance match among a million rows is rare, and far too little to hold a text.
DIGITS = 12


@dataclass(frozen=True)
class Training:
    figures: dict[str, Any]
    """As `table` takes them."""
    rows: frozenset[str] = frozenset()
    """Digests of the texts that were trained on. They can confirm a guess at a text, so they go where examples go."""


def training_of(saved: SavedFolder) -> Training | None:
    if not saved.config.get("training"):
        return None
    return Training(
        saved.config["training"], frozenset(saved.json(TRAINED_ROWS, [str]) if saved.has(TRAINED_ROWS) else ())
    )


def row_digest(fields: Iterable[str]) -> str:
    return digest_of(sorted(" ".join(field.casefold().split()) for field in fields))[:DIGITS]


def table(figures: dict[str, Any]) -> str:
    """Markdown."""
    rows = []
    for name, before, after, margin in figures["measures"]:
        places = 3 if name.endswith("loss") else 1
        rows.append([name, *(f"{x:.{places}f}" for x in (before, after)), f"{after - before:+.{places}f}"])
        rows[-1].append(f"±{margin:.{places}f}")
    titles = [figures["measured_on"], "before", "after", "change", "margin of error"]
    kept = "The trained weights were kept." if figures["kept"] else "The weights from before training were kept."
    minutes = f"The run took {figures['minutes']:.1f} minutes."
    return f"{tabulate(rows, titles, 'github', disable_numparse=True)}\n\n{minutes} {kept}"
