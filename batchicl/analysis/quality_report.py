"""What `quality` finds, as a few lines, a page or JSON."""

import html
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tabulate import tabulate

from batchicl.analysis.pages import as_page, tag
from batchicl.task.inputs import format_list
from batchicl.task.spelling import shorten
from batchicl.utils.files import write_whole

SHOWN, SHOWN_CLASSES = 5, 12
# It is too early to tell from an interval wider than this, and for a class, from fewer rows than this.
WIDEST, FEW_ROWS = 0.35, 10
CLASS_TITLES = ["label", "examples", "precision", "recall"]
_MEASURES = {
    "accuracy": "the share of texts that get the right label.",
    "F1": "the balance of precision and recall, over all labels or spans.",
    "precision": "of the times that a label was given, how many were right.",
    "recall": "of the times that a label was due, how many it was given.",
}


class Suspect(NamedTuple):
    example: int
    text: str
    label: Any
    """None if one seems to be missing."""
    likelier: Any
    """None if the label seems to be one too many."""
    probability: float
    place: str
    words: str | None
    """Those of a span."""

    @property
    def reason(self) -> str:
        subject = "it" if self.words is None else repr(shorten(self.words))
        if self.label is None:
            return f"{subject} seems to lack the label {self.likelier!r}"
        if self.likelier is None:
            return f"the label {self.label!r} seems not to belong"
        return f"{subject} is labelled {self.label!r}, but looks like {self.likelier!r}"


@dataclass(frozen=True, repr=False)
class Quality:
    """What `quality` finds. It prints as a short summary."""

    measure: str
    """It is "accuracy"; or F1, for multi-label tasks and spans."""
    accuracy: float
    """That measure on new texts, as a fraction."""
    interval: tuple[float, float]
    """It holds the true figure about 9 times in 10."""
    rows: int
    """How many examples it rests on. Those that `suggest` picked, or an adapter was trained on, do not count."""
    used_unlabelled: bool
    """Whether the model is less sure of unlabelled texts than of the examples, which has lowered the figures."""
    classes: list[dict[str, Any]]
    """Each one's `label`, `examples`, `precision` and `recall`, over all the examples. Those two are shares of the
    `precision_rows` that were given the label, and of the `recall_rows` that have it."""
    confusions: list[tuple[Any, Any, int]]
    """A label, what it was taken for, and how often."""
    suspects: list[Suspect]
    """Labels that the other examples contradict, each with its `place` and `reason`."""
    too_few: list[Any]
    """The classes with under three examples. The only example of a class counts as a mistake."""
    gain: float
    """What twice the labels would likely add."""
    has_enough: bool
    """Whether every class has five examples, and that gain is under 2 points with 90% confidence."""
    model: str
    source: str | None = None
    next_step: str | None = None
    """A command fills in these two: the file of examples, and what to run next."""

    @property
    def is_too_early(self) -> bool:
        return self.interval[1] - self.interval[0] > WIDEST

    @property
    def advice(self) -> str:
        if self.has_enough and not self.is_too_early:
            return "Twice the labels would likely add little."
        if self.too_few:
            return "More labels are needed: some classes have under three examples."
        if self.gain >= 0.015 and not self.is_too_early:
            return f"Twice the labels would likely add about {100 * self.gain:.0f} points."
        return "It is too early to tell what more labels would add."

    def findings(self) -> list[str]:
        low, high = (f"{edge:.0%}" for edge in self.interval)
        source = f"from {self.rows} examples by cross-validation"
        if not self.rows:
            lines = ["No example can judge this model. Label some rows at random, with at least two of a class."]
        elif self.is_too_early:
            lines = [f"It is too early to tell: the {self.measure} is {low} to {high} (90% interval), {source}."]
        else:
            lines = [f"The {self.measure} is about {self.accuracy:.0%} (90% interval {low} to {high}), {source}."]
            lines.append(self.advice)
        if self.rows < sum(row["examples"] for row in self.classes) and self.measure == "accuracy":
            lines.append("Near copies count once, and picked or trained rows count only in the table.")
        if self.used_unlabelled:
            lines.append("The model is less sure of the unlabelled texts, which lowers these figures.")
        if self.confusions:
            lines.append("Confused: " + "; ".join(f"{a!r} as {b!r} ({n})" for a, b, n in self.confusions[:SHOWN]) + ".")
        if self.too_few:
            lines.append(f"Too few examples: {format_list(list(map(repr, self.too_few)))}.")
        return lines

    def __repr__(self) -> str:
        checks = [f"Check {each.place}, {shorten(each.text, 70)!r}: {each.reason}." for each in self.suspects[:SHOWN]]
        rows = [
            [shorten(repr(row["label"])), row["examples"], _share(row, "precision"), _share(row, "recall")]
            for row in self._worst_first()[:SHOWN_CLASSES]
        ]
        table = [tabulate(rows, CLASS_TITLES)]
        if more := len(self.classes) - len(rows):
            table.append(f"... and {more} classes with a better recall")
        ending = [f"Next: {self.next_step}"] if self.next_step else []
        parts = [*self.findings(), *checks], table, [self._subject(), *self._explanations()], ending
        return "\n\n".join("\n".join(lines) for lines in parts if lines)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as JSON, or as a page, by the ending of the name."""
        check_report(path)
        data = asdict(self) | {"suspects": [each._asdict() for each in self.suspects]}
        content = json.dumps(data, indent=1, ensure_ascii=False) if Path(path).suffix == ".json" else self._page()
        write_whole(Path(path), content.encode())

    def _subject(self) -> str:
        return f"This is for {self.model}, on the examples{f' of {self.source}' if self.source else ''}."

    def _explanations(self) -> list[str]:
        return [f"{name[0].upper()}{name[1:]}: {_MEASURES[name]}" for name in (self.measure, "precision", "recall")]

    def _worst_first(self) -> list[dict[str, Any]]:
        return sorted(self.classes, key=lambda row: (row["recall_rows"] < 2, row["recall"] or 0))

    def _page(self) -> str:
        def cell(row: dict[str, Any], name: str) -> str:
            bar = f'<meter value="{row[name]:.3f}"></meter>' if row[f"{name}_rows"] >= FEW_ROWS else ""
            return f"<td>{_share(row, name)}{bar}</td>"

        parts = [tag("h1", "Quality"), tag("small", self._subject()), *(tag("p", line) for line in self.findings())]
        if self.suspects:
            items = (
                f"<li>{tag('b', s.place)}: {html.escape(s.reason)}.{tag('q', shorten(s.text, 400))}"
                for s in self.suspects
            )
            parts += [tag("h2", "Labels to check"), "<ul>", *items, "</ul>"]
        parts += [tag("h2", "Classes"), "<table><tr>", *(tag("th", title) for title in CLASS_TITLES)]
        for row in self._worst_first():
            parts += ["<tr>", tag("td", row["label"]), tag("td", row["examples"])]
            parts += [cell(row, "precision"), cell(row, "recall")]
        parts += ["</table>", *(f"<p>{tag('small', line)}" for line in self._explanations())]
        if self.next_step:
            parts += [tag("h2", "Next"), tag("code", self.next_step)]
        return as_page("Quality", parts)


def check_report(path: str | os.PathLike[str]) -> None:
    if Path(path).suffix not in (".json", ".html") or not Path(path).parent.is_dir():
        raise ValueError(f"Cannot write {path}: it must be a .json or an .html file, in an existing folder.")


def _share(row: dict[str, Any], name: str) -> str:
    share, rows = row[name], row[f"{name}_rows"]
    counts = f"{round((share or 0) * rows)} of {rows}"
    return f"{counts}, too early to tell" if rows < FEW_ROWS else f"{counts}, {share:.0%}"
