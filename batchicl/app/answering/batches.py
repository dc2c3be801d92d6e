"""A saved model as a function over batches, for Ray Data's `map_batches` and `datasets.map`."""

import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import pandas as pd
import pyarrow as pa

from batchicl.app.answering.columns import ERROR, OutputColumns, OutputOptions
from batchicl.app.teaching.student_predictor import StudentPredictor
from batchicl.data.table import is_blank
from batchicl.data.writing import unused_names
from batchicl.options import LoadOptions
from batchicl.prediction.model import Model
from batchicl.saved.folder import SavedFolder, locate


class BatchPredictor:
    """Adds the columns of `batchicl predict`, and `error`, to a batch. Each process loads the model once.

    A batch is a dict of columns, a pandas DataFrame or an Arrow table, and comes back as the same. That of
    `datasets.map` comes back as an Arrow table, in which a column has its type even where it is empty.

    Args:
        model: A saved model with its examples, or a student: a Hub name, or a folder that every worker has.
        columns: The text column, or one for each field. By default, those that are named as the model's fields.
        **options: Those of `AutoBatchICL.from_pretrained`. By default, a worker uses the GPU that it was given.
    """

    def __init__(self, model: str | os.PathLike[str], columns: str | Sequence[str] = (), **options: Any) -> None:
        self.model = os.fspath(model)
        self.columns = [columns] if isinstance(columns, str) else list(columns)
        self.options: dict[str, Any] = {"progress": False} | options
        self._saved = SavedFolder.find(
            locate(model, LoadOptions(**self.options))
        )  # so that a wrong name is refused at once

    def __getstate__(self) -> dict[str, Any]:
        """`datasets` keys its cache by this, so it has the config with its checksums, and not what was loaded."""
        return {name: value for name, value in vars(self).items() if name != "_output"}

    def __call__(self, batch: Any) -> Any:
        # `datasets` hands over a view of a table, and would type each new column by its first batch.
        batch = getattr(batch, "pa_table", batch)
        output = self._output
        is_arrow = isinstance(batch, pa.Table)
        titles = batch.column_names if is_arrow else list(batch.keys())
        task = output.predictor.task
        wanted = self.columns or list(task.template.fields)
        if not set(wanted) <= set(titles) or len(wanted) != len(task.template.fields):
            raise ValueError(f"The model reads {list(task.template.fields)}. Name as many of {titles} with columns=.")
        cells = (batch[name].to_pylist() if is_arrow else batch[name] for name in wanted)
        texts = [
            tuple("" if cell is pd.NA or is_blank(cell) else cell for cell in row) for row in zip(*cells, strict=True)
        ]
        answers = output(task.read_texts(texts))
        names = unused_names([*(column.name for column in output.columns), ERROR], titles)
        added = {name: [[*each.values, each.error][at] for each in answers] for at, name in enumerate(names)}
        if not is_arrow:
            return batch.assign(**added) if hasattr(batch, "assign") else dict(batch) | added
        for name, kind in zip(names, [*(column.type for column in output.columns), pa.string()], strict=True):
            batch = batch.append_column(name, pa.array(added[name], None if task.schema and name == names[0] else kind))
        return batch

    @cached_property
    def _output(self) -> OutputColumns:
        if self._saved and self._saved.is_student:
            return OutputColumns(Model(StudentPredictor.load(self._saved)), OutputOptions())
        from batchicl.lm_model import LMModel

        return OutputColumns(LMModel.from_pretrained(self.model, **self.options), OutputOptions())
