"""These functions evaluate methods, compare and explain fitted models, estimate quality, and summarise a file."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from batchicl.app.labelling.quality import quality
    from batchicl.app.labelling.quality_report import Quality
    from batchicl.app.scoring.building import compare
    from batchicl.app.scoring.comparison import Comparison
    from batchicl.app.summaries.building import summarise
    from batchicl.app.summaries.summary import Summary
    from batchicl.data.highlighting import highlight
    from batchicl.data.tasks import TaskSource
    from batchicl.studies.bootstrap import uncertainty
    from batchicl.studies.evaluation import evaluate
    from batchicl.studies.explanations import explain, influence, mislabelled_examples, nearest_examples
    from batchicl.studies.layers import induction_scores, layer_sweep, meta_gradients
    from batchicl.studies.report import Report
    from batchicl.studies.shot_counts import shots_needed
    from batchicl.studies.spectral import spectral_shots
    from batchicl.studies.views import view_scores

__all__ = [
    "Comparison",
    "Quality",
    "Report",
    "Summary",
    "TaskSource",
    "compare",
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
    "view_scores",
]
# Each name is imported on demand from its module, so that a summary with a student needs no torch.
_MODULES = {
    "Comparison": "app.scoring.comparison",
    "Quality": "app.labelling.quality_report",
    "Report": "studies.report",
    "Summary": "app.summaries.summary",
    "TaskSource": "data.tasks",
    "compare": "app.scoring.building",
    "evaluate": "studies.evaluation",
    "explain": "studies.explanations",
    "highlight": "data.highlighting",
    "induction_scores": "studies.layers",
    "influence": "studies.explanations",
    "layer_sweep": "studies.layers",
    "meta_gradients": "studies.layers",
    "mislabelled_examples": "studies.explanations",
    "nearest_examples": "studies.explanations",
    "quality": "app.labelling.quality",
    "shots_needed": "studies.shot_counts",
    "spectral_shots": "studies.spectral",
    "summarise": "app.summaries.building",
    "uncertainty": "studies.bootstrap",
    "view_scores": "studies.views",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(import_module(f"batchicl.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
