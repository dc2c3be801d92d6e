"""What to run after a summary: label a new topic, check rows, or label a file for the first time."""

import math
import os
import re
from argparse import Namespace
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import PurePath
from typing import Any, NamedTuple

from batchicl.app.cli.inputs import InputFiles
from batchicl.app.cli.next_commands import (
    choose_labeller,
    fit_command,
    labels_suffix,
    model_flags,
    new_model_folder,
    number_names,
    saved_model_flags,
    write_command,
)
from batchicl.app.summaries.checking.matching import Matched, Sample
from batchicl.app.summaries.checking.sources import is_on_disk
from batchicl.app.summaries.summary import Summary
from batchicl.app.summaries.topics.clusters import Topic
from batchicl.data import columns
from batchicl.data.labels_input import find_input
from batchicl.data.reading import split_source
from batchicl.data.table import Table

# This many checks are asked for at first, which take about five minutes.
FIRST_CHECKS = 50
NEW_TOPIC_FILE = "new_topic.csv"
_GROWING_SUFFIXES = (".jsonl", ".ndjson", ".csv", ".tsv")


class _Checking(NamedTuple):
    """One file to check."""

    source: str
    output: str
    text_columns: Sequence[str] | None
    more: int


@dataclass(frozen=True)
class NextSteps:
    """A writer of the commands that follow a summary. Each is one that this install can run with this model."""

    flags: Namespace
    """The flags as the user typed them."""
    table: Table
    inputs: InputFiles | None
    """The model's task and files. This is None for the output of predict, and for a model with no examples."""
    classes: Sequence[Any] = ()
    multilabel: bool = False
    matched: Matched | None = None

    def write(self, summary: Summary) -> str | None:
        """Return one whole command on each line, or None if there is nothing to do."""
        has_lm = bool(find_spec("torch")) and not (self.inputs and self.inputs.is_student)
        if not self.classes:
            commands = [self._label_first()] if has_lm else []
        elif summary.unfamiliar and self.inputs and has_lm:
            commands = self._label_new_topics(summary.unfamiliar)
        else:
            commands = self._check(summary.more_checks)
        return "\n".join(commands) or None

    @property
    def _parts(self) -> Sequence[Table]:
        """The table of each input file, in the order of the inputs."""
        return self.table.parts or [self.table]

    @property
    def _is_saved(self) -> bool:
        """Whether --model alone gives the model of this summary."""
        return bool(self.inputs) and not (self.flags.examples or self.flags.descriptions)

    def _text_columns(self, at: int) -> Sequence[str] | None:
        """Name the text columns of an input, where a command that is given only --model might not find them."""
        of_examples = self.inputs.task.spec.columns if self.inputs and not self._is_saved else None
        named = self.flags.input_text_column or self.flags.text_column or of_examples
        is_needed = named and list(named) != ["text"] and columns.has_columns(self._parts[at], named)
        return named if is_needed else None

    def _reading(self, at: int) -> dict[str, Any]:
        return {"text_column": self._text_columns(at), "encoding": self.flags.encoding}

    def _label_first(self) -> str:
        output = _choose_output(self.flags.input[0], "labels", labels_suffix(), ())
        values = model_flags(self.flags) | self._reading(0) | {"instruction": self.flags.instruction, "output": output}
        return write_command(choose_labeller(output), self.flags.input[:1], values)

    def _label_new_topics(self, topics: Sequence[Topic]) -> list[str]:
        origins = [(at, row.number) for at, part in enumerate(self._parts) for row in part.rows()]
        wanted = [origins[row] for topic in topics for row in topic.to_label]
        ((at, _),) = Counter(at for at, _ in wanted).most_common(1)
        source = self.flags.input[at]
        commands = []
        model = model_flags(self.flags)
        if not self._is_saved:  # only a saved model can be added to
            folder = new_model_folder()
            commands.append(write_command("fit", [], vars(self.flags) | {"report": None, "save": folder}))
            model = saved_model_flags(self.flags, folder)
        rows = [number for file, number in wanted if file == at]
        values = model | self._reading(at) | {"rows": rows, "output": NEW_TOPIC_FILE}
        commands.append(write_command("suggest", [source], values))
        # The labels file is ours, so the encoding of the user's own files does not apply to it.
        unlabelled = {}
        if not self.flags.encoding:
            unlabelled = {"unlabelled": source, "input_text_column": self._text_columns(at)}
        if self._is_saved:
            return [*commands, fit_command(model | unlabelled, NEW_TOPIC_FILE, adds=True)]
        values = {"examples": NEW_TOPIC_FILE, "add": True, **model, **unlabelled, "save": model["model"]}
        return [*commands, write_command("fit", [], values)]

    def _check(self, more_checks: int) -> list[str]:
        """Check the inputs that have no checks, and the checks that a class is newer than. Or else add more."""
        samples = self.matched.samples if self.matched else []
        growing = [sample for sample in samples if sample.file.name.lower().endswith(_GROWING_SUFFIXES)]
        steps = self._start_checks(samples) + [self._go_on(sample, 0) for sample in growing if self._is_older(sample)]
        unfinished = [sample for sample in growing if len(sample.draw.rows) < len(sample.rows)]
        if not steps and more_checks:
            steps = [self._go_on(sample, self._part_of(more_checks, sample)) for sample in unfinished]
        if not steps:
            return []
        checked = list(dict.fromkeys([*self.flags.checked, *(step.output for step in steps)]))
        again = write_command("summarise", self.flags.input, vars(self.flags) | {"checked": checked})
        return [*map(self._write_check, steps), again]

    def _part_of(self, more_checks: int, sample: Sample) -> int:
        """Give a sample its part of some checks that are to be spread evenly over the input's rows."""
        wanted = min(more_checks * len(sample.rows) / self.table.count, len(sample.rows) - len(sample.draw.rows))
        # If the input is only a part of the file that the checks are drawn from, most of them will miss it.
        draws_per_check = max(len(sample.checks) / max(len(sample.draw.rows), 1), 1)
        return math.ceil(wanted * draws_per_check)

    def _inputs_of(self, sample: Sample) -> list[int]:
        """Return the inputs that a sample has rows of, by their places."""
        places = []
        start = 0
        for at, part in enumerate(self._parts):
            if ((start <= sample.rows) & (sample.rows < start + part.count)).any():
                places.append(at)
            start += part.count
        return places

    def _start_checks(self, samples: Sequence[Sample]) -> list[_Checking]:
        checked = {at for sample in samples for at in self._inputs_of(sample)}
        steps: list[_Checking] = []
        for at, source in enumerate(self.flags.input):
            if at not in checked:
                taken = [step.output for step in steps]
                output = _choose_output(source, _stem_of(source), f"_checked{labels_suffix()}", taken)
                steps.append(_Checking(source, output, self._text_columns(at), FIRST_CHECKS))
        return steps

    def _is_older(self, sample: Sample) -> bool:
        assert self.matched is not None
        checks = self.matched.checks
        return any(row in checks.added_since and not checks.labels[row] for row in sample.draw.rows)

    def _go_on(self, sample: Sample, more: int) -> _Checking:
        """Draw from the same file as before, unless it is gone. The file of checks remembers its text columns."""
        at = self._inputs_of(sample)[0]
        if sample.is_located and is_on_disk(sample.source):
            return _Checking(sample.source, sample.file.name, None, more)
        return _Checking(self.flags.input[at], sample.file.name, self._text_columns(at), more)

    def _write_check(self, step: _Checking) -> str:
        values = model_flags(self.flags) if self._is_saved else {}
        if self.inputs:
            shown: Collection[Any] = self.inputs.task.classes if self._is_saved else ()
        else:  # the output of predict shows its own classes, though one file of several may lack some
            shown = self.classes if self.flags.input == [step.source] and not self.matched else ()
            values["prediction_column"] = self.flags.prediction_column if step.source in self.flags.input else None
        values |= {
            "check": True,
            "count": step.more,
            "classes": [name for name in self.classes if name not in shown],
            "kind": "multi_label" if self.multilabel and not self._is_saved else None,
            "text_column": step.text_columns,
            "encoding": self.flags.encoding,
            "output": step.output,
        }
        return write_command(choose_labeller(step.output), [step.source], values)


def _stem_of(source: str) -> str:
    """Name a source by its file and any sheet, in letters that every file system takes."""
    name, part = split_source(source)
    return re.sub(r"[^\w.-]+", "_", "_".join(filter(None, [PurePath(name).stem, part])))


def _choose_output(source: str, stem: str, ending: str, taken: Collection[str]) -> str:
    """Name a file that is free, or that has rows of this very source already."""

    def is_for_source(name: str) -> bool:
        try:
            earlier = find_input(name)
        except ValueError:  # it is some other file of the user's
            return False
        return earlier is not None and os.path.abspath(earlier) == os.path.abspath(source)

    names = (name for name in number_names(stem, ending) if name not in taken)
    return next(name for name in names if not os.path.exists(name) or is_for_source(name))
