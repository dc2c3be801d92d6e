"""A model as a function over batches, for Ray Data's `map_batches` and `datasets.map`."""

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
from batchicl.prediction.predictor import Predictor
from batchicl.saved.folder import SavedFolder, locate
from batchicl.task.inputs import WrongTypeError


class BatchPredictor:
    """A callable that adds the columns of `batchicl predict`, and `error`, to a batch.

    Each process loads a saved model once. A loaded model answers as it was fitted when it was given. A loaded LM is
    never copied to another process, so for several processes, save the model and name its folder.

    A batch is a dict of columns, a pandas DataFrame or an Arrow table, and comes back as the same. A batch
    of `datasets.map` comes back as an Arrow table, in which a column has its type even where it is empty.

    Args:
        model: A fitted `AutoBatchICL` or `Student`, or the save of one: a Hub name, or a folder that every worker has.
        columns: The text column, or one for each field. By default, the columns named as the model's fields.
        **options: For a save, the keywords of `AutoBatchICL.from_pretrained`. By default, a worker uses the GPU that it
            was given.
    """

    def __init__(
        self, model: str | os.PathLike[str] | Model, columns: str | Sequence[str] = (), **options: Any
    ) -> None:
        self.columns = [columns] if isinstance(columns, str) else list(columns)
        self.options: dict[str, Any] = {"progress": False} | options
        self._name: str | None = None
        self._saved: SavedFolder | None = None
        self._given: Predictor | None = None
        if isinstance(model, Model):
            if options:
                raise WrongTypeError(f"{list(options)} cannot apply to a model that is already loaded.")
            self._given = model.predictor_
        elif isinstance(model, str | os.PathLike):
            self._name = os.fspath(model)
            # The model is looked up now, so that a wrong name is refused at once.
            self._saved = SavedFolder.find(locate(model, LoadOptions.of(**self.options)))
        else:
            raise WrongTypeError(
                f"model must be an AutoBatchICL, a Student or the name of a save, not a {type(model).__name__}."
            )

    def __getstate__(self) -> dict[str, Any]:
        """Return the state without any LM.

        `datasets` keys its cache by this, so all that the answers depend on stays in: a save's config with its
        checksums, a loaded student as it is, or the identity and the threshold of any other loaded model.
        """
        state = {name: value for name, value in vars(self).items() if name != "_output"}
        if self._given and not isinstance(self._given, StudentPredictor):
            state |= {"_given": None, "_identity": (self._given.identity(), self._given.abstention_threshold())}
        return state

    def __call__(self, batch: Any) -> Any:
        """Return the batch with the model's answers as further columns."""
        # `datasets` hands over a view of a table, and would type each new column by its first batch.
        batch = getattr(batch, "pa_table", batch)
        output = self._output
        task = output.predictor.task
        is_arrow = isinstance(batch, pa.Table)
        titles = batch.column_names if is_arrow else list(batch.keys())
        answers = output(task.read_texts(self._read_cells(batch, titles)))

        names = unused_names([*(column.name for column in output.columns), ERROR], titles)
        rows = [[*answer.values, answer.error] for answer in answers]
        added = {name: [row[at] for row in rows] for at, name in enumerate(names)}
        if is_arrow:
            types = [*(column.type for column in output.columns), pa.string()]
            if task.schema:
                types[0] = None  # Arrow infers the type of JSON answers from their values
            for name, column_type in zip(names, types, strict=True):
                batch = batch.append_column(name, pa.array(added[name], column_type))
            return batch
        if hasattr(batch, "assign"):
            return batch.assign(**added)
        return dict(batch) | added

    def _read_cells(self, batch: Any, titles: list[str]) -> list[tuple[Any, ...]]:
        """Return each row's cells in the text columns, with an empty text for a missing value."""
        fields = list(self._output.predictor.task.template.fields)
        wanted = self.columns or fields
        if not set(wanted) <= set(titles) or len(wanted) != len(fields):
            raise ValueError(f"The model reads {fields}. Name as many of {titles} with columns=.")
        columns = [batch[name] for name in wanted]
        if isinstance(batch, pa.Table):
            columns = [column.to_pylist() for column in columns]
        rows = zip(*columns, strict=True)
        return [tuple("" if cell is pd.NA or is_blank(cell) else cell for cell in row) for row in rows]

    @cached_property
    def _output(self) -> OutputColumns:
        if self._given:
            return OutputColumns(Model(self._given), OutputOptions())
        if self._name is None:
            raise ValueError(
                "A loaded LM is not copied to other processes. Call model.save_pretrained(folder), and give "
                "BatchPredictor that folder."
            )
        if self._saved and self._saved.is_student:
            return OutputColumns(Model(StudentPredictor.load(self._saved)), OutputOptions())
        from batchicl.lm_model import LMModel

        return OutputColumns(LMModel.from_pretrained(self._name, **self.options), OutputOptions())
