"""What a finished job tells its user: the rows with no answer, the counts of the labels, and what a cascade saved."""

import sys
from collections import Counter

from batchicl.app.answering.columns import ERROR, OutputColumns
from batchicl.app.answering.journal import Journal
from batchicl.app.teaching.cascade import Cascade
from batchicl.data.table import Table
from batchicl.task.inputs import as_several, format_list
from batchicl.task.spelling import shorten

# So many row numbers are kept for each remark. That is more than a message lists, so it can show that others follow.
KEPT_ROW_NUMBERS = 6
_REMARKS = {
    "empty": "had no text, and got no prediction",
    "abstained": "{were} not sure enough, and got no prediction",
    "unfinished": "ran out of tokens before the answer ended",
    "failed": f"got no answer, and the column {ERROR!r} says why",
}


def print_remarks(journal: Journal, table: Table, output: OutputColumns) -> None:
    """Print to standard error what the user should know of the answers in a complete journal."""
    _report_incomplete_rows(journal, table)
    if output.sample:
        _report_counts(journal, output.sample.describe_unfamiliar(output.predictor))
    if isinstance(output.predictor, Cascade):
        at = [column.name for column in output.columns].index("answered_by")
        counts = Counter(values[at] for page in journal.read() for values, _, _ in page["answers"])
        print(output.predictor.describe_saving(counts["lm"], counts["student"]), file=sys.stderr)


def _report_incomplete_rows(journal: Journal, table: Table) -> None:
    counts = dict.fromkeys(_REMARKS, 0)
    first_rows: dict[str, list[int]] = {kind: [] for kind in _REMARKS}
    for page in journal.read():
        for number, (_, kind, _) in zip(page["numbers"], page["answers"], strict=True):
            if kind:
                counts[kind] += 1
                if counts[kind] <= KEPT_ROW_NUMBERS:
                    first_rows[kind].append(number)
    for kind, count in counts.items():
        if count:
            remark = _REMARKS[kind].format(were="was" if count == 1 else "were")
            print(f"{count:,} of them {remark} ({table.list_rows(first_rows[kind])}).", file=sys.stderr)


def _report_counts(journal: Journal, new_topics: str | None) -> None:
    predictions = (values[0] for page in journal.read() for values, _, _ in page["answers"])
    counts = Counter(label for prediction in predictions if prediction is not None for label in as_several(prediction))
    listed = format_list([f"{shorten(str(label))} {count:,}" for label, count in counts.most_common()])
    print(f"Answers: {listed or 'none'}. For shares with intervals, see batchicl summarise.", file=sys.stderr)
    if new_topics:
        print(f"{new_topics} batchicl summarise shows them.", file=sys.stderr)
