"""Measuring methods, explaining a fitted model, and summarising a file."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from batchicl.analysis.bootstrap import uncertainty
    from batchicl.analysis.estimates import quality
    from batchicl.analysis.evaluation import evaluate
    from batchicl.analysis.explanations import explain, influence, mislabelled_examples, nearest_examples
    from batchicl.analysis.layers import induction_scores, layer_sweep, meta_gradients
    from batchicl.analysis.quality_report import Quality
    from batchicl.analysis.report import Report
    from batchicl.analysis.shot_counts import shots_needed
    from batchicl.analysis.spectral import spectral_shots
    from batchicl.analysis.summaries.building import summarise
    from batchicl.analysis.summaries.summary import Summary
    from batchicl.data.highlighting import highlight
    from batchicl.data.tasks import TaskSource

__all__ = [
    "Quality",
    "Report",
    "Summary",
    "TaskSource",
    "evaluate",
    "explain",
    "highlight",
    "induction_scores",
    "influence",
    "layer_sweep",
    "meta_gradients",
    "mislabelled_examples",
    "nearest_examples",
    "quality",
    "shots_needed",
    "spectral_shots",
    "summarise",
    "uncertainty",
]
# A name is imported on demand from the first of these that has it, so that summaries need no torch.
_MODULES = (
    "summaries.building",
    "quality_report",
    "estimates",
    "evaluation",
    "explanations",
    "bootstrap",
    "layers",
    "shot_counts",
    "spectral",
)


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    paths = ["batchicl.data.highlighting"] if name == "highlight" else [f"{__name__}.{module}" for module in _MODULES]
    return next(getattr(module, name) for module in map(import_module, paths) if hasattr(module, name))
