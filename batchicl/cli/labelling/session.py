"""What the page shows and changes. The labels file is the truth, and nothing here waits for the model."""

import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

from batchicl.analysis.summaries.shares import proportion
from batchicl.cli.checking.stamps import Codes, code_of, find_known, read_stamp, stamp_of
from batchicl.cli.labelling.classes import Classes
from batchicl.cli.labelling.labels_file import LabelsFile, Record
from batchicl.data.checks import MAX_SKIPPED, are_too_many_skipped
from batchicl.data.labels_sheet import KIND, KNOWN_CLASSES, LABEL, NONE_FITS, RANDOM, SKIPPED, STATUS, name_row
from batchicl.data.table import is_blank
from batchicl.task.inputs import as_several
from batchicl.task.kinds import KINDS
from batchicl.task.spans import checked_spans, words
from batchicl.task.spelling import shorten
from batchicl.task.unlabelled import RANDOM_ONE_IN

MAX_UNDO, LISTED_CHARACTERS = 200, 2_000


class Change(NamedTuple):
    """One action. It is kept by row, so that undoing it leaves other changes to the file alone."""

    description: str
    rows: Mapping[str, tuple[Record | None, Record | None]]
    """By the text's digest: its record before and after."""
    classes: tuple[Classes, Classes] | None = None
    renamed: tuple[str, str] | None = None

    def reverse(self) -> "Change":
        rows = {key: (after, before) for key, (before, after) in self.rows.items()}
        return Change(self.description, rows, self.classes and self.classes[::-1], self.renamed and self.renamed[::-1])


class Session:
    """`lock` guards all of it, and is notified when the labels change. An action returns a line on what it did."""

    def __init__(self, file: LabelsFile, classes: Sequence[str]) -> None:
        self.file = file
        self.kind = KINDS[file.kind or "classification"]
        file.kind = self.kind.name
        if self.kind.has_spans and len(file.fields) > 1:
            raise ValueError("Spans are offsets into one text. Name one --text-column.")
        self.lock = threading.Condition()
        self.version = 0
        self.queue: dict[str, bool] = {}
        """The digests of the next texts, and whether each was drawn at random."""
        self.guesses: dict[str, list[dict[str, Any]]] = {}
        """For some of those: the likely labels or spans, each with its `score`."""
        self.doubts: dict[str, str] = {}
        """For the answers that the others contradict: why."""
        self.topics: list[tuple[list[str], float, list[str]]] = []
        """Each one's words, its share of the file, and the digests of its typical texts."""
        self.status = "" if file.draws else "Loading the model. You can start already."
        self.quality: dict[str, Any] = {}
        self.notice = ""
        self._done: list[Change] = []
        self._undone: list[Change] = []
        self._renamed: tuple[int, tuple[str, str] | None] = 0, None
        self._turn = 0
        self._shown: tuple[str, Record] | None = None
        self._older: list[str] = []
        """The digests of checks that said "none" before some class was added."""
        self._passed_over: set[str] = set()
        if file.draws:
            self._stamp_earlier_checks()
        self.classes = replace(file.classes, kind=file.kind).add_unless_former([*file.model_classes, *classes])
        self._take_in()
        self._show_next()

    def state(self) -> dict[str, Any]:
        with self.lock:
            problem = ""
            try:
                self.refresh()
            except (ValueError, OSError) as error:  # as while it is being edited
                problem = f"{error} Nothing is saved until that is mended."
            answers = list(self._answers.values())
            counts = Counter(name for record in answers for name in self._names(record[LABEL]))
            return {
                "kind": self.kind.name,
                "version": self.version,
                "file": self.file.path.name,
                "turn": self._turn,
                "item": self._shown and self._describe(*self._shown),
                "classes": [
                    {"name": name, "key": key, "count": counts[name]}
                    for key, name in enumerate(self.classes.by_key, 1)
                    if name is not None
                ],
                "counts": Counter(map(self._status_of, answers)),
                "renamed": self._renamed,
                "status": self.status,
                "problem": problem,
                "notice": self.notice,
                "quality": self.quality,
                "shares": self._estimate_shares() if self.file.draws else None,
                "share_of_none": self._estimate_share_of_none() if self.file.draws else None,
                "warning": self._warn_of_skips() if self.file.draws else "",
                "topics": self._describe_topics(),
                "doubts": self.doubts,
                "can_undo": bool(self._done or answers),
                "can_redo": bool(self._undone),
            }

    def list_answers(self) -> list[dict[str, Any]]:
        """The latest first."""
        with self.lock:
            return [
                {
                    "key": key,
                    "place": name_row(record),
                    "text": shorten(" / ".join(self.file.text_of(record)).strip(), LISTED_CHARACTERS),
                    "names": self._names(record[LABEL]),
                    "status": self._status_of(record),
                    "answer": self._say(record),
                }
                for key, record in reversed(self._answers.items())
            ]

    def refresh(self) -> None:
        if self.file.reload():
            self._take_in()
            self.notice = f"Took in changes that were made to {self.file.path.name} from outside."
            if self._shown is None:
                self._show_next()

    def answer(self, key: str, label: Any = None, status: str | None = None) -> str:
        """A second answer for one text takes the place of the first."""
        if status not in (None, SKIPPED, NONE_FITS):
            raise ValueError(f"There is no status {status!r}.")
        if status == NONE_FITS and not self.kind.single_label:
            label, status = [], None
        earlier = self._record_of(key)
        if status == SKIPPED and key in self._older:
            self._passed_over.add(key)
            self._show_next()
            return f"Kept {name_row(earlier)} as {self._say(earlier)}."
        label = None if status else self._check(label, self.file.text_of(earlier)[0])
        record = earlier | {LABEL: label, STATUS: status}
        if self.file.draws:
            record[KNOWN_CLASSES] = stamp_of(map(code_of, [*self.classes.names, *self._names(label)]))
        was = f", in place of {self._say(earlier)}" if key in self._answers else ""
        change = Change(f"{name_row(record)}: {self._say(record)}{was}", {key: (self._records.get(key), record)})
        return self._do(change)

    def name_topic(self, keys: list[str], name: str) -> str:
        """Labels those of a topic's typical texts that the user has seen and left ticked."""
        if not self.kind.single_label or not (keys := [key for key in keys if key not in self._answers]):
            raise ValueError("No text without an answer is ticked.")
        answer = {LABEL: self._check(name, ""), STATUS: None}
        rows = {key: (self._records.get(key), self._record_of(key) | answer) for key in keys}
        return self._do(Change(f"{len(keys)} texts of a topic as {answer[LABEL]}", rows))

    def open(self, key: str) -> str:
        self._show(key, self._record_of(key))
        return f"Opened {name_row(self._record_of(key))}."

    def add(self, name: str) -> str:
        self.classes = self.classes.add([name])
        self.file.write_classes(self.classes)
        self._older = self._find_older_checks()
        return f"Added the class {self.classes.spell(name)}."

    def rename(self, old: str, new: str) -> str:
        classes, new = self.classes.rename(old, new)
        rows = {
            key: (record, record | {LABEL: self._rename_in(record, old, new)})
            for key, record in self._answers.items()
            if old in self._names(record[LABEL])
        }
        verb = f"merged {old} into {new}" if new in self.classes.names and new != old else f"renamed {old} to {new}"
        return self._do(Change(verb, rows, (self.classes, classes), (old, new)))

    def undo(self) -> str:
        if not self._done and self._answers:  # an answer of an earlier run
            key, record = list(self._answers.items())[-1]
            opened = record | {LABEL: None, STATUS: None}
            self._done.append(Change(f"{name_row(record)}: {self._say(record)}", {key: (opened, record)}))
        return self._move(self._done, self._undone, "undo", "Undid")

    def redo(self) -> str:
        return self._move(self._undone, self._done, "redo", "Redid")

    def _do(self, change: Change) -> str:
        self._apply(change)
        self._done = [*self._done[-MAX_UNDO:], change]
        self._undone = []
        if not change.renamed:
            self._show_next()
        return f"Saved: {change.description}."

    def _move(self, source: list[Change], target: list[Change], verb: str, past: str) -> str:
        if not source:
            return f"There is nothing to {verb}."
        change = source[-1].reverse() if verb == "undo" else source[-1]
        if any(
            self._answer_in(self._records.get(key)) != self._answer_in(was) for key, (was, _) in change.rows.items()
        ):
            return f"Cannot {verb} {source.pop().description}, since that was changed in the file."
        self._apply(change)
        target.append(source.pop())
        if not change.renamed and verb == "undo":
            key, (undone, _) = next(iter(change.rows.items()))
            assert undone is not None
            self.queue = {key: bool(undone[RANDOM])} | self.queue
            self._show(key, undone)
        elif not change.renamed:
            self._show_next()
        return f"{past} {change.description}."

    def _apply(self, change: Change) -> None:
        records = []
        answer_cells = (LABEL, STATUS, KNOWN_CLASSES) if self.file.draws else (LABEL, STATUS)
        for record in self.file.records:
            before, after = change.rows.get(self.file.key_of(record), (record, record))
            has_notes = any(cell for title, cell in record.items() if title not in (*(before or ()), KIND))
            if after or has_notes:  # the user's own cells stay as they are now
                answer = {} if after is record else {name: (after or {}).get(name) for name in answer_cells}
                records.append(record | answer)
        records += [after for key, (_, after) in change.rows.items() if after and key not in self._records]
        self.file.write(records)
        if change.classes and change.renamed:
            old, new = change.classes
            self.classes = replace(new, by_key=new.by_key + self.classes.by_key[len(old.by_key) :])
            if change.renamed[0] not in self.classes.names:
                self._rename_guesses(*change.renamed)
        for key in change.rows:
            self.doubts.pop(key, None)
        self.notice = ""
        self._take_in()

    def _rename_guesses(self, old: str, new: str) -> None:
        self._renamed = self._renamed[0] + 1, (old, new)
        for guess in (guess for guesses in self.guesses.values() for guess in guesses if guess[LABEL] == old):
            guess[LABEL] = new
        if self._shown and not is_blank(self._shown[1][LABEL]):
            key, record = self._shown
            self._shown = key, record | {LABEL: self._rename_in(record, old, new)}

    def _take_in(self) -> None:
        self._records = {self.file.key_of(record): record for record in self.file.records}
        if self.file.draws:  # the blank row with which `suggest` asks again must not hide the answer
            self._records |= {self.file.key_of(each): each for each in self.file.records if any(self._answer_in(each))}
        self._answers = {key: record for key, record in self._records.items() if any(self._answer_in(record))}
        labels = (record[LABEL] for record in self._answers.values() if not is_blank(record[LABEL]))
        self.classes = self.classes.add(name for label in labels for name in self.kind.names_in(label))
        self.file.write_classes(self.classes)
        self._older = self._find_older_checks()
        # Rows that `suggest` has added come first.
        listed = {key: bool(record[RANDOM]) for key, record in self._records.items() if key not in self._answers}
        self.queue = listed | self.queue | listed
        self.version += 1
        with self.lock:
            self.lock.notify_all()

    def _find_known(self, records: Sequence[Record], classes: Classes) -> list[Codes]:
        stamps = [read_stamp(record.get(KNOWN_CLASSES)) for record in records]
        labels = [() if is_blank(record[LABEL]) else self.kind.names_in(record[LABEL]) for record in records]
        return find_known(stamps, labels, classes)

    def _stamp_earlier_checks(self) -> None:
        """Stamp the answers that have no stamp, while the file's classes still are those that they knew."""
        records = []
        for record, known in zip(
            self.file.records, self._find_known(self.file.records, self.file.classes), strict=True
        ):
            needs_stamp = any(self._answer_in(record)) and read_stamp(record.get(KNOWN_CLASSES)) is None
            records.append(record | {KNOWN_CLASSES: stamp_of(known)} if needs_stamp else record)
        if records != self.file.records:
            self.file.write(records)

    def _find_older_checks(self) -> list[str]:
        if not self.file.draws:
            return []
        present = set(map(code_of, self.classes.names))
        known = self._find_known(list(self._answers.values()), self.classes)
        return [
            key
            for (key, record), codes in zip(self._answers.items(), known, strict=True)
            if key in self.file.rows and not present <= codes and self._status_of(record) == NONE_FITS
        ]

    def _show_next(self) -> None:
        """Until the model has chosen some, rows come at random."""
        self.queue = {key: is_random for key, is_random in self.queue.items() if key not in self._answers}
        self.queue = {key: mark for key, mark in self.queue.items() if key in self._records or key in self.file.rows}
        if not self.queue:
            keys = list(self.file.rows)
            order = keys if self.file.draws else [*keys[::RANDOM_ONE_IN], *keys]
            with suppress(StopIteration):
                self.queue[next(key for key in order if key not in self._answers)] = True
        self._turn += 1
        again = [key for key in self._older if key not in self._passed_over]
        self._shown = next(((key, self._record_of(key)) for key in [*again, *self.queue]), None)

    def _show(self, key: str, record: Record) -> None:
        self._turn += 1
        self._shown = key, record

    def take_picks(self, picks: dict[str, bool]) -> list[str]:
        """They follow the text that is shown, which keeps its mark. Returns the texts to come."""
        with self.lock:
            kept = {key: mark for at, (key, mark) in enumerate(self.queue.items()) if not at or key in self._records}
            self.queue = kept | picks | kept
            return [key for key in self.queue if key in self.file.rows]

    def take_guesses(self, guesses: dict[str, list[dict[str, Any]]]) -> None:
        """The guess for the text that is shown never changes under the user's hand."""
        with self.lock:
            shown = {key: old for key, old in self.guesses.items() if self._shown and key == self._shown[0]}
            self.guesses = guesses | shown

    def _record_of(self, key: str) -> Record:
        if key not in self._records and key not in self.file.rows:
            raise ValueError("That text is no longer in the file.")
        return self._records.get(key) or self.file.new_record(key, self.queue.get(key, False))

    def _describe(self, key: str, record: Record) -> dict[str, Any]:
        text = self.file.text_of(record)
        return {
            "key": key,
            "place": name_row(record),
            "fields": list(zip(self.file.fields, text, strict=True)),
            "words": words(text[0]) if self.kind.has_spans else [],
            "marks": self._marks(record),
            "saved": self._say(self._answers[key]) if key in self._answers else None,
            "is_older": key in self._older,
            "guess": [guess for guess in self.guesses.get(key, ()) if guess[LABEL] in self.classes.names],
        }

    def _describe_topics(self) -> list[dict[str, Any]]:
        """Those that have no class yet."""
        return [
            {"words": words, "share": share, "texts": {key: " / ".join(self.file.rows[key].text) for key in unseen}}
            for words, share, keys in self.topics
            if 2 * len(unseen := [key for key in keys if key not in self._answers]) > len(keys)
        ]

    def _drawn_answers(self) -> list[Record]:
        """List the checks in the order of drawing, in which a text's copies come again."""
        return [self._answers[key] for key in takewhile(self._answers.__contains__, self.file.draws or ())]

    def _checked_labels(self) -> list[list[str]]:
        return [self._names(record[LABEL]) for record in self._drawn_answers() if self._status_of(record) != SKIPPED]

    def _estimate_shares(self) -> dict[str, tuple[float, float, float]]:
        """From the checks alone, since the model's answers are not to be seen here."""
        labels = self._checked_labels()
        counts = Counter(name for names in labels for name in names)
        return {name: proportion(counts[name], len(labels)) for name in self.classes.names} if labels else {}

    def _estimate_share_of_none(self) -> tuple[float, float, float] | None:
        labels = self._checked_labels()
        return proportion(labels.count([]), len(labels)) if labels else None

    def _warn_of_skips(self) -> str:
        drawn = len(self._drawn_answers())
        skipped = drawn - len(self._checked_labels())
        if not are_too_many_skipped(skipped, drawn):
            return ""
        return (
            f"You have skipped {skipped} of {drawn} checks. With over {MAX_SKIPPED:.0%} skipped, the rest are no "
            "random sample, and summarise refuses them. Answer some under Review."
        )

    def _marks(self, record: Record) -> list[dict[str, Any]]:
        """Each has a `label`, and a span's has its `start` and `end`."""
        if not self.kind.has_spans or is_blank(record[LABEL]):
            return [{LABEL: name} for name in self._names(record[LABEL])]
        return self._check(record[LABEL], self.file.text_of(record)[0])

    def _say(self, record: Record) -> str:
        text = self.file.text_of(record)[0]
        marks = [
            f"{shorten(text[mark['start'] : mark['end']], 30)} as {mark[LABEL]}" if "start" in mark else mark[LABEL]
            for mark in self._marks(record)
        ]
        return ", ".join(marks) or self._status_of(record)

    def _status_of(self, record: Record) -> str:
        if self._names(record[LABEL]):
            return "labelled"
        return SKIPPED if is_blank(record[LABEL]) and record.get(STATUS) != NONE_FITS else NONE_FITS

    @staticmethod
    def _answer_in(record: Record | None) -> tuple[Any, ...]:
        cells = [(record or {}).get(name) for name in (LABEL, STATUS)]
        return tuple(None if is_blank(cell) else [cell] for cell in cells)

    def _names(self, label: Any) -> list[str]:
        return [] if is_blank(label) else list(map(self.classes.spell, self.kind.names_in(label)))

    def _rename_in(self, record: Record, old: str, new: str) -> Any:
        marks = [mark | {LABEL: new} if mark[LABEL] == old else mark for mark in self._marks(record)]
        names = sorted({mark[LABEL] for mark in marks})
        return marks if self.kind.has_spans else names[0] if self.kind.single_label else names

    def _check(self, label: Any, text: str) -> Any:
        if self.kind.has_spans:
            spans = checked_spans(text, label, "The answer")
            return [span._replace(label=self.classes.spell(span.label))._asdict() for span in spans]
        if not all(isinstance(name, str) for name in ([label] if self.kind.single_label else as_several(label))):
            raise ValueError("A label must be the name of a class.")
        return self.classes.spell(label) if self.kind.single_label else sorted(set(self._names(label)))
