"""Figures, drawn without pyplot so that they need no display and leave no global state."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from batchicl.utils.extras import missing, require

Target = str | os.PathLike[str] | None
"""A target is a file whose ending names a picture format, or None for no plot."""

# Figures are 840 by 504 pixels, which suits a page of text.
_INCHES = (7, 4.2)
_DOTS_PER_INCH = 120

# Users' labels may hold dollar signs, which must not be read as mathematics.
_STYLE = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False}


def check(target: Target) -> None:
    """Refuse a target that cannot be drawn. Call this before the long work whose result is to be drawn."""
    if target is None:
        return
    require("plots")
    from matplotlib.backend_bases import FigureCanvasBase

    path = Path(target)
    file_type = path.suffix[1:].lower() or "png"
    if not path.parent.is_dir() or file_type not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"Cannot draw {path}: it must be a picture, such as a .png, in an existing folder.")


def if_possible(target: Path) -> Target:
    """Return the target of a plot that nobody asked for, or warn and return None if matplotlib is missing."""
    message = missing("plots")
    if message:
        warnings.warn(f"Leaving out {target.name}. {message}", stacklevel=2)
        return None
    return target


def draw(target: Target, painter: Callable[..., None], *data: Any) -> None:
    """Call `painter(figure, *data)` on a new figure, and save the figure to the target, if there is one."""
    if target is None:
        return
    require("plots")
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=_INCHES, layout="constrained")
        painter(figure, *data)
        figure.savefig(target, dpi=_DOTS_PER_INCH)
