"""Measuring methods on labelled tasks."""

from batchicl.analysis.evaluation import evaluate
from batchicl.analysis.report import Report
from batchicl.task_data import TaskSource

__all__ = ["Report", "TaskSource", "evaluate"]
