"""Making checks, in a sheet or on the page, and summarising with them."""

from unittest import mock

import pandas as pd
import pytest

from batchicl.app.cli.inputs import find_saved_task
from batchicl.app.cli.main import build_parser, main
from batchicl.app.labelling.labels_file import LabelsFile
from batchicl.app.labelling.session import Session
from batchicl.app.summaries import class_summary
from batchicl.app.summaries.command import build_summary


def run(*words):
    assert main(words) == 0


def summarise(*words):
    return build_summary(build_parser().parse_args(["summarise", *words]))


class _StopError(Exception):
    pass


def given_to_estimator(*words):
    """Return the model or its answers, and the `Checks`, that the command hands on."""
    estimator = mock.Mock(side_effect=_StopError)
    patched = mock.patch.multiple(class_summary, summarise_model=estimator, summarise_answers=estimator)
    with patched, pytest.raises(_StopError):
        summarise(*words)
    model, _, _, checks = estimator.call_args.args
    return model, checks


def read_sheet(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def fill_in(path, label_of, blank=()):
    """Answer a sheet's rows, except those at `blank`. A label of None says that no class fits."""
    sheet = read_sheet(path)
    for at, text in enumerate(sheet["text"]):
        if at not in blank:
            label = label_of[text.removeprefix("'")]
            sheet.loc[at, "status" if label is None else "label"] = "none fits" if label is None else label
    sheet.to_csv(path, index=False)


def open_checks(*words):
    """Open what is behind the page of `batchicl label`, with these arguments."""
    flags = build_parser().parse_args(["label", "--check", *words])
    return Session(LabelsFile.open(flags, verbatim=True, known=find_saved_task(flags)), flags.classes)


def answer(session, count, label_of):
    for _ in range(count):
        item = session.state()["item"]
        label = label_of[item["fields"][0][1]]
        session.answer(item["key"], label, "none fits" if label is None else None)
