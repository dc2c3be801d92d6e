"""Measuring methods, and explaining a fitted model. Results are NumPy arrays, or dicts of them."""

from batchicl.analysis.bootstrap import uncertainty
from batchicl.analysis.estimates import quality
from batchicl.analysis.evaluation import evaluate
from batchicl.analysis.explanations import explain, influence, mislabelled_examples, nearest_examples
from batchicl.analysis.layers import induction_scores, layer_sweep, meta_gradients
from batchicl.analysis.quality_report import Quality
from batchicl.analysis.report import Report
from batchicl.analysis.shot_counts import shots_needed
from batchicl.analysis.spectral import spectral_shots
from batchicl.data.highlighting import highlight
from batchicl.data.tasks import TaskSource

__all__ = [
    "Quality",
    "Report",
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
    "uncertainty",
]
