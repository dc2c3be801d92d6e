"""The matching of files of checks to the rows of an input, with notes on whatever does not count."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from batchicl.app.summaries.checking.checks import Checks, are_too_many_skipped
from batchicl.app.summaries.checking.class_names import ClassNames, describe_answer
from batchicl.app.summaries.checking.draws import Draw, find_older_rows, retrace_draw
from batchicl.app.summaries.checking.files import Check, CheckFile
from batchicl.app.summaries.checking.sources import InputRows, SourceFinder
from batchicl.data.labels_sheet import list_places
from batchicl.task.inputs import format_list

# Any two files share some common texts. Checks are for another file if it has less than this share of their rare ones.
LEAST_FOUND = 0.2
# Fewer checks than this could be an input's first draws by chance.
LEAST_FIRST_DRAWS = 3


@dataclass(frozen=True)
class Sample:
    """The checks that one file has of one source, and the rows of the input that they stand for."""

    file: CheckFile
    source: str
    checks: list[Check]
    """The checks that have an answer."""
    rows: np.ndarray
    is_located: bool
    """Whether the source's rows could be told. Otherwise `rows` are all of the input's."""
    draw: Draw


class Matched(NamedTuple):
    """The checks of a summary, and the samples that they came from."""

    checks: Checks
    samples: list[Sample]


class _Vote(NamedTuple):
    check: Check
    file_name: str
    classes: frozenset[Any]
    added_since: tuple[Any, ...]


def read_check_files(names: Sequence[str], multilabel: bool, separator: str | None = None) -> list[CheckFile]:
    """Read each file once, in an order that does not depend on the order of the names."""
    distinct = {os.path.realpath(name): name for name in sorted(names)}
    return [CheckFile.read(distinct[path], multilabel, separator) for path in sorted(distinct)]


def match_checks(
    rows: InputRows, files: Sequence[CheckFile], names: ClassNames, multilabel: bool, encoding: str | None = None
) -> Matched:
    """Find each check's rows and classes. Checks that are plainly no random sample are refused."""
    samples, notes = _find_samples(rows, files, encoding)
    votes = _collect_votes(rows, samples, names, multilabel)
    for sample in samples:
        notes += _describe_lost_checks(rows, sample)
        notes += _check_coverage(rows, sample, samples, set(votes), names.notes)
    labels: dict[int, Any] = {}
    added_since = {}
    disputes = {}
    for row, cast in sorted(votes.items()):
        cast = [vote for vote in cast if not any(_is_outdated(vote, other) for other in cast)]
        winners = _find_majority(cast)
        if len(winners) < len(cast):
            disputes[_describe_dispute(cast)] = bool(winners)
        if not winners:
            continue
        classes = sorted(winners[0].classes, key=str)
        labels[row] = classes if multilabel else next(iter(classes), None)
        later = [name for name in winners[0].added_since if all(name in vote.added_since for vote in winners)]
        if later:
            added_since[row] = tuple(later)
    notes += [*names.notes, *_describe_disputes(disputes), *_describe_older(votes, added_since)]
    if not labels:
        raise ValueError(" ".join([f"No check counts for {rows.name}.", *notes]))
    frames = _number_frames(len(rows.keys), samples)
    notes += _describe_frames(rows, samples)
    return Matched(Checks(labels, added_since, frames, tuple(dict.fromkeys(notes))), samples)


def _find_samples(rows: InputRows, files: Sequence[CheckFile], encoding: str | None) -> tuple[list[Sample], list[str]]:
    """Split the files by source, and retrace each draw. The notes are on checks that are not for this input."""
    every_row = np.arange(len(rows.keys))
    first_row = dict(zip(rows.keys[::-1].tolist(), every_row[::-1].tolist(), strict=True))
    first_row.pop(0, None)  # the key of an empty text
    notes = []
    belonging = []
    for file in files:
        answered = [check for check in file.checks if check.names is not None]
        if not answered:
            notes.append(f"{file.name} has no answers yet.")
        for source in sorted({check.source for check in answered}):
            checks = [check for check in answered if check.source == source]
            found = {check.key for check in checks if check.key in first_row}
            if _are_for_input(rows, found, len(checks) - len(found)):
                belonging.append((file, source, checks, found))
            else:
                notes.append(
                    f"The checks in {file.name} were drawn from {source or 'another file'}, and do not count: "
                    f"{rows.name} has {len(found)} of their {len(checks)} texts."
                )
    finder = SourceFinder(rows, encoding)
    samples = []
    # Where files were pasted together, the source that comes first gets the first copies of a text that they share.
    usual_rows = [np.median([first_row[key] for key in found]) for *_, found in belonging]
    for at in np.argsort(usual_rows, kind="stable"):
        file, source, checks, found = belonging[at]
        located = finder.find(source, file.text_columns, found)
        own_rows = every_row if located is None else located
        draw = retrace_draw(rows, own_rows, found, file.standing_answers())
        samples.append(Sample(file, source, checks, own_rows, located is not None, draw))
    return samples, notes


def _are_for_input(rows: InputRows, found: set[int], lacking: int) -> bool:
    """Tell whether checks belong to this input, which has the keys `found` and is `lacking` so many others."""
    if len(found) > lacking:
        return True
    copies = Counter(key for key in rows.keys.tolist() if key in found)
    rare = sum(count == 1 for count in copies.values())
    if rare >= LEAST_FOUND * (rare + lacking):
        return True
    # A filtered copy lacks most of the checks, but those that it has are the first that are drawn from it.
    draw = retrace_draw(rows, np.arange(len(rows.keys)), found, found)
    return len(found) >= LEAST_FIRST_DRAWS and set(rows.keys[draw.rows].tolist()) == found


def _collect_votes(
    rows: InputRows, samples: Sequence[Sample], names: ClassNames, multilabel: bool
) -> dict[int, list[_Vote]]:
    """Return each drawn row's answers, except those with a label that is no class."""
    votes = defaultdict(list)
    for file in {sample.file.name: sample.file for sample in samples}.values():
        answers = file.standing_answers()
        for row in {row for sample in samples if sample.file is file for row in sample.draw.rows}:
            for check in answers.get(int(rows.keys[row]), ()):
                if (classes := names.read(check)) is None:
                    continue
                # A row with one label has no room for a later class. Without a stamp, too little is known to doubt it.
                is_open = not classes or (multilabel and check.stamp is not None)
                votes[row].append(_Vote(check, file.name, classes, names.added_since(check) if is_open else ()))
    return votes


def _is_outdated(vote: _Vote, other: _Vote) -> bool:
    """Tell whether the other answer differs only by classes that came after this one."""
    return vote.classes < other.classes and other.classes - vote.classes <= set(vote.added_since)


def _find_majority(votes: list[_Vote]) -> list[_Vote]:
    """Return the votes that agree, if they are over half of all."""
    commonest, count = Counter(vote.classes for vote in votes).most_common(1)[0]
    return [vote for vote in votes if vote.classes == commonest] if 2 * count > len(votes) else []


def _describe_dispute(votes: list[_Vote]) -> str:
    answers = sorted(f"{describe_answer(vote.classes)} in {vote.file_name}" for vote in votes)
    return f"{min(vote.check.place for vote in votes)} is {' and '.join(answers)}"


def _describe_disputes(disputes: dict[str, bool]) -> Iterator[str]:
    """Yield the notes on checks that disagree. `disputes` tells of each whether a majority has settled it."""
    for is_settled, outcome in ((False, "are left out"), (True, "the majority decides")):
        if places := [place for place, settled in disputes.items() if settled is is_settled]:
            yield f"Some checks disagree, and {outcome}: {list_places(places)}."


def _describe_older(votes: dict[int, list[_Vote]], added_since: dict[int, tuple[Any, ...]]) -> Iterator[str]:
    if added_since:
        classes = describe_answer({name for names in added_since.values() for name in names})
        places = list_places(votes[row][0].check.place for row in added_since)
        yield f"Some checks seem to be older than {classes}, and say nothing for or against that: {places}."


def _describe_lost_checks(rows: InputRows, sample: Sample) -> Iterator[str]:
    gone = _find_gone(rows, sample)
    reasons = {
        "their texts were retyped there": [check for check in gone if check.is_retyped],
        "their rows are gone from the input, or have changed": [check for check in gone if not check.is_retyped],
        "a random draw would not reach them now": [check for check in sample.checks if check.key in sample.draw.strays],
    }
    for reason, checks in reasons.items():
        if checks:
            places = list_places(check.place for check in checks)
            yield f"Some checks in {sample.file.name} do not count, since {reason}: {places}."


def _find_gone(rows: InputRows, sample: Sample) -> list[Check]:
    present = set(rows.keys[sample.rows].tolist()) - {0}
    return [check for check in sample.checks if check.key not in present]


def _check_coverage(
    rows: InputRows, sample: Sample, samples: Sequence[Sample], answered: set[int], label_notes: list[str]
) -> Iterator[str]:
    """Note the drawn rows that have no answer, and refuse a sample that has lost too many of them."""
    name = sample.file.name
    listed = {check.key: check for check in sample.file.checks}
    unanswered = [row for row in sample.draw.rows if row not in answered]
    unusable = [listed[key] for key in rows.keys[unanswered].tolist() if key in listed]
    skipped = [check.place for check in unusable if check.names is None]
    unlisted = {int(rows.keys[row]): row for row in reversed(unanswered) if int(rows.keys[row]) not in listed}
    stated = {check.key: check.number for check in sample.checks if check.number is not None}
    older = find_older_rows(rows, sample.rows, stated, sorted(unlisted.values()))
    gone = _find_gone(rows, sample)

    # A text that has changed in the input is drawn anew, so it leaves a gap that nobody chose.
    deleted = max(len(older) - sum(not check.is_retyped for check in gone), 0)
    missing = len(unusable) + deleted
    drawn = len(sample.draw.rows) - len(unanswered) + missing
    if are_too_many_skipped(missing, drawn):
        places = list_places([*(check.place for check in unusable), *map(rows.name_row, older)])
        problem = (
            f"{missing} of the {drawn} checks of {name} have no answer that counts, or were deleted or retyped, so "
            f"the rest are no random sample: {places}. Answer those first. Running the check again lists any that "
            "are missing."
        )
        raise ValueError(" ".join([problem, *label_notes]))

    if skipped:
        yield f"Some checks in {name} have no answer, and are taken to be like the others: {list_places(skipped)}."
    retyped = {check.number for check in gone if check.is_retyped}
    gaps = [row for row in unlisted.values() if rows.numbers[row] not in retyped]
    if not sample.is_located and _count_sources(samples) > 1:  # its gaps are mostly rows of the other sources
        gaps = [row for row in gaps if row in older]
    if gaps:
        yield (
            f"{name} lacks some rows of the random sample, which were deleted there, or are new in the input: "
            f"{list_places(map(rows.name_row, gaps))}. They are taken to be like the others, until the check is run "
            "again."
        )


def _count_sources(samples: Sequence[Sample]) -> int:
    return len({os.path.abspath(sample.source) for sample in samples})


def _number_frames(count: int, samples: Sequence[Sample]) -> np.ndarray | None:
    """Return each row's sampling frame, or None if there is only one.

    Rows that the same samples could have drawn had the same chance, and so are one frame.
    """
    frames = np.zeros(count, int)
    for sample in samples:
        frames *= 2
        frames[sample.rows] += 1
        frames = pd.factorize(frames)[0]
    return frames if frames.any() else None


def _describe_frames(rows: InputRows, samples: Sequence[Sample]) -> Iterator[str]:
    unknown = sorted({PurePath(sample.source).name or sample.file.name for sample in samples if not sample.is_located})
    if unknown and _count_sources(samples) > 1:
        yield (
            f"Nothing tells which rows of {rows.name} came from {format_list(unknown, 5)}. Their checks count as if "
            "drawn from all rows alike, so a file that was checked more densely weighs too much."
        )
    is_covered = rows.keys == 0
    for sample in samples:
        is_covered[sample.rows] = True
    for at, count in sorted(Counter(rows.files[~is_covered].tolist()).items()):
        total = np.sum(rows.files == at)
        yield f"{count:,} of the {total:,} rows of {rows.file_names[at]} are from no file that was checked."
