"""Figures, drawn without pyplot so that they need no display and leave no global state."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from batchicl.utils.extras import missing, require

Target = str | os.PathLike[str] | None
"""A file whose ending names a picture format, or None for no plot."""

# Users' labels may hold dollar signs, which must not be read as mathematics.
_STYLE = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False}


def check(target: Target) -> None:
    """Before the long work whose result is to be drawn."""
    if target is None:
        return
    require("plots")
    from matplotlib.backend_bases import FigureCanvasBase

    path = Path(target)
    if not path.parent.is_dir() or (path.suffix[1:].lower() or "png") not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"Cannot draw {path}: it must be a picture, such as a .png, in an existing folder.")


def if_possible(target: Path) -> Target:
    """For a plot that nobody asked for: without matplotlib it is left out, with a warning."""
    if message := missing("plots"):
        warnings.warn(f"Leaving out {target.name}. {message}", stacklevel=2)
    return None if message else target


def draw(target: Target, painter: Callable[..., None], *data: Any) -> None:
    if target is None:
        return
    require("plots")
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(7, 4.2), layout="constrained")
        painter(figure, *data)
        figure.savefig(target, dpi=120)
