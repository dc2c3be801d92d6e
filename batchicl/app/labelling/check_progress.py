"""What the page needs only while rows are checked: which classes each check knew, and the shares so far."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from batchicl.app.labelling.labels_file import Record
from batchicl.app.labelling.marks import Marking, answer_in
from batchicl.app.summaries.checking.checks import MAX_SKIPPED, are_too_many_skipped
from batchicl.app.summaries.checking.stamps import Codes, code_of, find_known, read_stamp, stamp_of
from batchicl.app.summaries.shares import proportion
from batchicl.data.labels_sheet import KNOWN_CLASSES, LABEL, NONE_FITS, SKIPPED
from batchicl.data.table import is_blank


def stamp_earlier_checks(marking: Marking) -> None:
    """Stamp the answers that have no stamp, while the file's classes still are those that they knew."""
    file = marking.file
    records = []
    for record, known in zip(file.records, _find_known(marking, file.records), strict=True):
        needs_stamp = any(answer_in(record)) and read_stamp(record.get(KNOWN_CLASSES)) is None
        records.append(record | {KNOWN_CLASSES: stamp_of(known)} if needs_stamp else record)
    if records != file.records:
        file.write(records)


def find_older_checks(marking: Marking, answers: Mapping[str, Record]) -> list[str]:
    """List the checks that said "none" before some class was added."""
    present = set(map(code_of, marking.classes.names))
    known = _find_known(marking, list(answers.values()))
    return [
        key
        for (key, record), codes in zip(answers.items(), known, strict=True)
        if key in marking.file.rows and not present <= codes and marking.status(record) == NONE_FITS
    ]


def describe_checks(marking: Marking, answers: Mapping[str, Record]) -> dict[str, Any]:
    """Give the shares from the checks alone, since the model's answers are not to be seen here, and any warning."""
    # In the order of drawing, a text's copies come again.
    drawn = [answers[key] for key in takewhile(answers.__contains__, marking.file.draws or ())]
    labels = [marking.names(record) for record in drawn if marking.status(record) != SKIPPED]
    counts = Counter(name for names in labels for name in names)
    warning = ""
    skipped = len(drawn) - len(labels)
    if are_too_many_skipped(skipped, len(drawn)):
        warning = (
            f"You have skipped {skipped} of {len(drawn)} checks. With over {MAX_SKIPPED:.0%} skipped, the rest are no "
            "random sample, and summarise refuses them. Answer some under Review."
        )
    return {
        "shares": {name: proportion(counts[name], len(labels)) for name in marking.classes.names} if labels else {},
        "share_of_none": proportion(labels.count([]), len(labels)) if labels else None,
        "warning": warning,
    }


def _find_known(marking: Marking, records: Sequence[Record]) -> list[Codes]:
    stamps = [read_stamp(record.get(KNOWN_CLASSES)) for record in records]
    labels = [() if is_blank(record[LABEL]) else marking.kind.names_in(record[LABEL]) for record in records]
    return find_known(stamps, labels, marking.classes)
