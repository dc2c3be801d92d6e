"""What `quality` finds, as a few lines, a page or JSON."""

import html
import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tabulate import tabulate

from batchicl.app.common.pages import as_page, tag
from batchicl.app.labelling.disagreements import Disagreement
from batchicl.app.summaries.report.wording import counted, visible
from batchicl.data.labels_sheet import CONFIRMED, QUOTED_CHARACTERS, name_by_text
from batchicl.prediction.accuracy import AccuracyEstimate
from batchicl.task.spelling import shorten
from batchicl.utils.files import write_whole

# The printed report lists this many confusions and rows to check, this many classes, and this many doubts about one
# row. They are rough choices that keep it short. A saved report has all the classes and rows.
SHOWN = 5
SHOWN_CLASSES = 12
SHOWN_OF_A_ROW = 3
# The page quotes this much of a text to check.
PAGE_CHARACTERS = 400
# It is too early to tell of a class from fewer rows than this.
FEW_ROWS = 10
CLASS_TITLES = ["label", "examples", "precision", "recall"]
_MEASURES = {
    "accuracy": "the share of texts that get the right label.",
    "F1": "the balance of precision and recall, over all labels or spans.",
    "precision": "of the times that a label was given, how many were right.",
    "recall": "of the times that a label was due, how many it was given.",
}
_LEFT_OUT = {
    "taught": "that a teacher labelled",
    "picked": "picked as worth labelling, and not at random",
    "trained": "that the model was trained on",
    "copies": "repeating another example, or nearly",
    "alone": "with too few others to be judged by",
}
_HOW_TO_CONFIRM = (
    "If a label in a labels file is right, mark it as checked, and it is not listed again: open it under Review on the "
    f"labelling page and press Enter, or write true under {CONFIRMED!r}."
)
_HOW_TO_REVIEW = (
    "To give those rows your own labels, pass the saved model as --model to batchicl label and open Review, or to "
    "batchicl suggest --disagreements."
)
# A table that is wider than a phone scrolls, rather than break its words.
_STYLE = """
.table { overflow-x: auto } td { overflow-wrap: normal }
@media (max-width: 30em) { table { font-size: .85em } th { font-size: .75em } td, th { padding: .3em .25em } }
"""


class Suspect(NamedTuple):
    """One doubt about an example's label."""

    example: int
    """The example's index."""
    text: str
    label: Any
    """The label that the example has, or None if a label seems to be missing."""
    likelier: Any
    """The label that seems right, or None if the example seems to have one label too many."""
    probability: float
    """How sure the other examples make the model that the label is wrong."""
    place: str
    """The example's row in its file, or else the start of its text."""
    words: str | None
    """The words of the span, in a task of spans."""
    context: str | None = None
    """The span in brackets among its neighbours, if the text has those words more than once."""

    @property
    def reason(self) -> str:
        """The doubt in words, as a clause."""
        subject = "it" if self.words is None else repr(shorten(self.words))
        if self.context:
            subject += f" in {self.context!r}"
        if self.label is None:
            return f"{subject} seems to lack the label {self.likelier!r}"
        if self.likelier is None:
            return f"the label {self.label!r} seems not to belong"
        return f"{subject} is labelled {self.label!r}, but looks like {self.likelier!r}"


@dataclass(frozen=True, repr=False)
class Quality(AccuracyEstimate):
    """What `quality` finds. It prints as a short summary."""

    classes: list[dict[str, Any]]
    """Each class's `label`, `examples`, `precision` and `recall`, over all of a person's examples. The last two are
    shares of the `precision_rows` that were given the label, and of the `recall_rows` that have it."""
    confusions: list[tuple[Any, Any, int]]
    """Each entry has a label, what the model took it for, and how often."""
    suspects: list[Suspect]
    """Labels that the other examples contradict, the strongest doubt first, each with its `place` and `reason`. A row
    that is marked as `confirmed` in its labels file is never among them."""
    model: str
    """The name of the model."""
    left_out: dict[str, int]
    """How many examples are not among the `rows`, by the reason: "taught" by a teacher, "picked", "trained", near
    "copies", or "alone", with too few others to be judged by."""
    disagreements: list[Disagreement] = field(default_factory=list)
    """A teacher's examples that the model answers otherwise, the strongest disagreement first. Each has its `text`, the
    `teacher`, the `teacher_labels` and the `model_labels`."""
    source: str | None = None
    """Where the examples are from. Only a command fills in this and the next two."""
    next_reason: str | None = None
    """The reason to take the next step."""
    next_step: str | None = None
    """The shell command to run next."""

    def findings(self) -> list[str]:
        """Return the main findings as sentences."""
        lines = self.headline()
        if self.left_out:
            lines.append(self._explain_counts())
        if self.used_unlabelled:
            lines.append("The model is less sure of the unlabelled texts, which lowers these figures.")
        if self.confusions:
            pairs = [f"{label!r} as {answer!r} ({count})" for label, answer, count in self.confusions]
            lines.append(f"Confused: {_first_few(pairs, SHOWN)}.")
        if self.too_few:
            lines.append(f"Too few examples: {_first_few(list(map(repr, self.too_few)), SHOWN_CLASSES, ', ')}.")
        if self.disagreements:
            taught = counted(self.left_out["taught"], "label")
            count = len(self.disagreements)
            lines.append(
                f"When fitted without each in turn, the model disagrees with {count:,} of the teacher's {taught}. "
                f"Those are the rows that it finds hardest, so the teacher may well be right. {_HOW_TO_REVIEW}"
            )
        return lines

    def __repr__(self) -> str:
        rows = [
            [shorten(repr(row["label"])), row["examples"], _share(row, "precision"), _share(row, "recall")]
            for row in self._worst_first()[:SHOWN_CLASSES]
        ]
        table = [tabulate(rows, CLASS_TITLES)]
        if len(self.classes) > len(rows):
            table.append(f"... and {len(self.classes) - len(rows)} classes with a better recall")
        ending = []
        if self.next_reason:
            ending.append(self.next_reason)
        if self.next_step:
            ending.append(f"Next: {self.next_step}")
        parts = self.findings(), self._list_checks(), table, [self._subject(), *self._explanations()], ending
        return "\n\n".join("\n".join(lines) for lines in parts if lines)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as JSON or as a page, by the ending of the name: .json or .html."""
        check_report(path)
        if Path(path).suffix == ".json":
            data = asdict(self) | {
                "suspects": [suspect._asdict() for suspect in self.suspects],
                "disagreements": [disagreement._asdict() for disagreement in self.disagreements],
            }
            content = json.dumps(data, indent=1, ensure_ascii=False)
        else:
            content = self._page()
        write_whole(Path(path), content.encode())

    def _explain_counts(self) -> str:
        examples = counted(self.rows + sum(self.left_out.values()), "example")
        reasons = "; ".join(f"{count:,} {_LEFT_OUT[reason]}" for reason, count in self.left_out.items())
        line = f"It learned from {examples}, and is judged on {self.rows:,}. That leaves out {reasons}."
        in_table = self.left_out.get("picked", 0) + self.left_out.get("trained", 0)
        if in_table:
            line += f" The table of classes is from {self.rows + in_table:,}, with any that were picked or trained on."
        return line

    def _doubts_by_row(self) -> list[list[Suspect]]:
        """Group the doubts by example. Both the examples and each example's doubts have the strongest first."""
        rows: dict[int, list[Suspect]] = {}
        for suspect in self.suspects:
            rows.setdefault(suspect.example, []).append(suspect)
        return list(rows.values())

    def _list_checks(self) -> list[str]:
        rows = self._doubts_by_row()
        lines = []
        for doubts in rows[:SHOWN]:
            place, text = doubts[0].place, doubts[0].text
            quote = "" if place == name_by_text(text) else f", {shorten(text, QUOTED_CHARACTERS)!r}"
            reasons = _first_few([doubt.reason for doubt in doubts], SHOWN_OF_A_ROW)
            lines.append(f"Check {visible(place)}{quote}: {reasons}.")
        if len(rows) > SHOWN:
            lines.append(f"These are {SHOWN} of the {len(rows):,} rows to check. A report (--report FILE) lists all.")
        return [*lines, _HOW_TO_CONFIRM] if lines else []

    def _subject(self) -> str:
        examples = f"the examples of {self.source}" if self.source else "the examples"
        return f"This is for {self.model}, on {examples}."

    def _explanations(self) -> list[str]:
        return [f"{name[0].upper()}{name[1:]}: {_MEASURES[name]}" for name in (self.measure, "precision", "recall")]

    def _worst_first(self) -> list[dict[str, Any]]:
        """Sort the classes by recall. A class with under two rows comes last, since its recall says nothing."""
        return sorted(self.classes, key=lambda row: (row["recall_rows"] < 2, row["recall"] or 0))

    def _page(self) -> str:
        parts = [tag("h1", "Quality"), tag("small", self._subject())]
        parts += [tag("p", line) for line in self.findings()]
        if self.suspects:
            items = map(_list_item, self._doubts_by_row())
            parts += [tag("h2", "Labels to check"), tag("p", _HOW_TO_CONFIRM), "<ul>", *items, "</ul>"]
        parts += [tag("h2", "Classes"), _class_table(self._worst_first())]
        parts += [f"<p>{tag('small', line)}" for line in self._explanations()]
        if self.next_step:
            parts.append(tag("h2", "Next"))
            if self.next_reason:
                parts.append(tag("p", self.next_reason))
            parts.append(tag("code", self.next_step))
        return as_page("Quality", parts, _STYLE)


def _class_table(classes: list[dict[str, Any]]) -> str:
    parts = ["<tr>", *(tag("th", title) for title in CLASS_TITLES)]
    for row in classes:
        name = tag("td", row["label"]).replace("_", "_<wbr>")  # an underscore stands between words
        parts += ["<tr>", name, tag("td", row["examples"]), _share_cell(row, "precision"), _share_cell(row, "recall")]
    return f'<div class="table"><table>{"".join(parts)}</table></div>'


def _share_cell(row: dict[str, Any], name: str) -> str:
    bar = f'<meter value="{row[name]:.3f}"></meter>' if row[f"{name}_rows"] >= FEW_ROWS else ""
    return f"<td>{_share(row, name)}{bar}</td>"


def _list_item(doubts: list[Suspect]) -> str:
    reasons = html.escape("; ".join(doubt.reason for doubt in doubts))
    return f"<li>{tag('b', doubts[0].place)}: {reasons}.{tag('q', shorten(doubts[0].text, PAGE_CHARACTERS))}"


def _first_few(items: list[str], most: int, separator: str = "; ") -> str:
    """List some items, and say how many more there are."""
    more = [f"and {len(items) - most:,} more"] if len(items) > most else []
    return separator.join([*items[:most], *more])


def check_report(path: str | os.PathLike[str]) -> None:
    """Refuse a path to which a report of quality cannot be written."""
    if Path(path).suffix not in (".json", ".html") or not Path(path).parent.is_dir():
        raise ValueError(f"Cannot write {path}: it must be a .json or an .html file, in an existing folder.")


def _share(row: dict[str, Any], name: str) -> str:
    """Put a class's "precision" or "recall" into words, with the counts that it rests on."""
    share, rows = row[name], row[f"{name}_rows"]
    counts = f"{round((share or 0) * rows)} of {rows}"
    return f"{counts}, too early to tell" if rows < FEW_ROWS else f"{counts}, {share:.0%}"
