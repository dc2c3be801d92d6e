"""The sentences and tables that the printed comparison and its page have in common."""

from typing import NamedTuple

from batchicl.app.scoring.comparison import Answering, ClassScore, Comparison, ModelScore, ScoredRow
from batchicl.app.summaries.report.wording import counted
from batchicl.prediction.accuracy import LEVEL
from batchicl.prediction.intervals import Estimate
from batchicl.task.inputs import format_list
from batchicl.task.spelling import shorten

INTERVAL = f"{LEVEL:.0%} interval"


class Cell(NamedTuple):
    """A table's cell has a figure or a name, and may have a lesser detail such as an interval."""

    main: str
    detail: str = ""
    is_worse: bool = False


class RowList(NamedTuple):
    """A list of rows to look at has a heading, and names the models whose answers it shows."""

    heading: str
    rows: list[ScoredRow]
    names: list[str]


def model_table(comparison: Comparison) -> list[list[Cell]]:
    """Return the titles, and then each model's score and its difference from the first."""
    first, *others = comparison.models
    titles = [Cell("model"), Cell(comparison.measure, INTERVAL)]
    if others:
        titles.append(Cell(f"points over {first}", INTERVAL))
    table = [titles]
    for name, model in comparison.models.items():
        score = model.score
        cells = [Cell(name), Cell(f"{score.value:.1%}", f"{score.low:.1%} to {score.high:.1%}")]
        table.append([*cells, _difference_cell(model.difference, digits=1)] if others else cells)
    return table


def class_table(comparison: Comparison) -> list[list[Cell]]:
    """Return the titles, and then each class's scores. The class that most needs a look comes first."""
    names = list(comparison.models)
    measure = "recall" if comparison.measure == "accuracy" else "F1"
    titles = [Cell("class"), Cell("count")]
    if len(names) == 1:
        titles += [Cell(measure, INTERVAL), Cell("precision")]
    else:
        titles += [Cell(name, measure) for name in names]
        titles += [Cell("change" if len(names) == 2 else f"change in {name}", INTERVAL) for name in names[1:]]

    table = [titles]
    by_class = zip(*(model.classes for model in comparison.models.values()), strict=True)
    for scores in sorted(by_class, key=lambda scores: _urgency(scores[-1])):
        first, *others = scores
        cells = [Cell(first.label), Cell(f"{first.wanted:,}")]
        if others:
            cells += [Cell(f"{each.score.value:.0%}" if each.score else "") for each in scores]
            cells += [_difference_cell(each.difference, digits=0) for each in others]
        else:
            cells += _lone_class_cells(first)
        table.append(cells)
    return table


def findings(comparison: Comparison) -> list[str]:
    """Return sentences on how each model compares with the first, and on what calibrated models answer."""
    first, *others = comparison.models
    rows = counted(len(comparison.rows), "row")
    lines = []
    if not others:
        right = sum(row.right[first] for row in comparison.rows)
        lines.append(f"Of {rows}, {first} gets {right:,} exactly right.")
    for name in others:
        model = comparison.models[name]
        better, worse = (len(comparison.changed_rows(name, change)) for change in ("better", "worse"))
        lines.append(f"{_verdict(name, model, first)} Of {rows}, it does better on {better:,} and worse on {worse:,}.")
        if model.worse_classes:
            lines.append(_name_worse_classes(name, model.worse_classes))
    for name, model in comparison.models.items():
        if model.answering:
            lines.append(_describe_answering(name, model.answering, rows))
    return lines


def row_lists(comparison: Comparison) -> list[RowList]:
    """Return the lists of changed rows that are not empty, or for one model, the list of its mistakes."""
    first, *others = comparison.models
    lists = []
    if not others:
        lists.append(RowList("Mistakes", [row for row in comparison.rows if not row.right[first]], [first]))
    for name in others:
        headings = {"worse": f"Worse in {name}", "better": f"Better in {name}", "different": f"Still wrong in {name}"}
        for change, heading in headings.items():
            lists.append(RowList(heading, comparison.changed_rows(name, change), [first, name]))
    return [each for each in lists if each.rows]


def shown_answer(answer: str | None) -> str:
    """Return an answer, or words that stand for a missing or an empty one."""
    if answer is None:
        return "(no answer)"
    return answer or "(none)"


def _difference_cell(difference: Estimate | None, digits: int) -> Cell:
    if difference is None:
        return Cell("")
    value, low, high = (f"{100 * figure:+.{digits}f}" if figure else "0" for figure in difference)
    return Cell(value, f"{low} to {high}", is_worse=difference.value < 0)


def _lone_class_cells(scores: ClassScore) -> list[Cell]:
    score = scores.score
    main = Cell(f"{score.value:.0%}", f"{score.low:.0%} to {score.high:.0%}") if score else Cell("")
    if not scores.given:
        return [main, Cell("")]
    return [main, Cell(f"{scores.right / scores.given:.0%}", f"{scores.right:,} of {scores.given:,}")]


def _urgency(scores: ClassScore) -> tuple[bool, float]:
    """Return a key that puts the largest fall first, or else the lowest score. A class with no rows comes last."""
    figure = scores.difference or scores.score
    return figure is None, figure.value if figure else 0.0


def _verdict(name: str, model: ModelScore, first: str) -> str:
    if model.is_clearly_worse:
        return f"{name} is clearly worse than {first}."
    if model.is_clearly_better:
        return f"{name} is clearly better than {first}."
    return f"{name} is not clearly better or worse than {first}."


def _name_worse_classes(name: str, classes: list[ClassScore]) -> str:
    """Name the classes whose score fell, with those apart whose fall may be chance."""
    clear: list[str] = []
    unclear: list[str] = []
    for each in classes:
        is_clear = each.difference is not None and each.difference.high < 0
        (clear if is_clear else unclear).append(repr(shorten(each.label)))
    lines = [f"Classes that got worse in {name}: {format_list(clear)}."] if clear else []
    if unclear:
        lines.append(f"Classes that score lower in {name}, perhaps by chance: {format_list(unclear)}.")
    return " ".join(lines)


def _describe_answering(name: str, answering: Answering, rows: str) -> str:
    line = f"At its target precision of {answering.target:g}, {name} answers {answering.answered:,} of the {rows}"
    if precision := answering.precision:
        line += f", and {precision.value:.1%} of those are right ({precision.low:.1%} to {precision.high:.1%})"
    if answering.calibration_rows:
        return f"{line}. That may flatter it, since it was calibrated on {answering.calibration_rows:,} of the rows."
    return f"{line}."
