"""What the user does on the page. The labels file is the truth, and nothing here waits for the model."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from batchicl.app.common.class_list import Classes
from batchicl.app.labelling import check_progress, screen
from batchicl.app.labelling.disagreements import Disagreement
from batchicl.app.labelling.history import Desk, History, Mark, Step, View
from batchicl.app.labelling.labels_file import LabelsFile, Record
from batchicl.app.labelling.marks import Marking, answer_in, rename_marks
from batchicl.app.summaries.checking.stamps import code_of, stamp_of
from batchicl.data.labels_sheet import (
    CONFIRMED,
    KIND,
    KNOWN_CLASSES,
    LABEL,
    NONE_FITS,
    RANDOM,
    SKIPPED,
    STATUS,
    name_row,
)
from batchicl.data.table import is_blank
from batchicl.task.kinds import KINDS
from batchicl.task.spelling import flag_of
from batchicl.task.task import text_key
from batchicl.task.unlabelled import RANDOM_ONE_IN

# The cells of a record that a step may change. All others are the user's own.
_ANSWER_CELLS = LABEL, STATUS, CONFIRMED, KNOWN_CLASSES


class TopicCard(NamedTuple):
    """A topic that the page offers to name."""

    words: list[str]
    share: float
    """The topic's share of the file's rows."""
    keys: list[str]
    """The keys of its rows, the most typical first."""


class Session:
    """The state of one labelling page, and the actions that the user can take on it.

    `lock` guards all of it, and is notified when the labels change. An action returns a line on what it did. A row's
    key is the digest of its text.
    """

    def __init__(self, file: LabelsFile, classes: Sequence[str]) -> None:
        self.file = file
        self.kind = KINDS[file.kind or "classification"]
        file.kind = self.kind.name
        if self.kind.has_spans and len(file.fields) > 1:
            raise ValueError("Spans are offsets into one text. Name one --text-column.")
        self.lock = threading.Condition()
        self.version = 0
        self.turn = 0
        """A counter that grows whenever another text is shown."""
        self.history = History()
        self.view: View | None = None
        """The tab on which the last undo or redo shows."""
        self.queue: dict[str, bool] = {}
        """The next rows, and whether each was drawn at random."""
        self.guesses: dict[str, list[dict[str, Any]]] = {}
        """The likely labels or spans of some of the next rows, each with its `score`."""
        self.topics: list[TopicCard] | None = None
        self.status = "" if file.draws else "Loading the model. You can start already."
        self.quality: dict[str, Any] = {}
        self.notice = ""
        self._doubts: dict[str, tuple[str, Any]] = {}
        self._disagreements: dict[str, Disagreement] = {}
        self._was_random: dict[str, bool] = {}
        self._passed_over: set[str] = set()
        self._is_unreadable = False
        if file.draws:
            check_progress.stamp_earlier_checks(Marking(self.kind, file, file.classes))
        self.desk = Desk(replace(file.classes, kind=file.kind).add_unless_former([*file.model_classes, *classes]))
        self._take_in()
        self._show(self._find_next())

    @property
    def classes(self) -> Classes:
        """The classes that the user can choose from now."""
        return self.desk.classes

    @property
    def marking(self) -> Marking:
        """The reader and writer of answers, for the present classes."""
        return Marking(self.kind, self.file, self.classes)

    @property
    def doubts(self) -> dict[str, str]:
        """The reason for each doubt about an answer that is neither corrected nor confirmed, by the row's key."""
        return {
            key: reason
            for key, (reason, label) in self._doubts.items()
            if (record := self.answers.get(key)) and record[LABEL] == label and not flag_of(record.get(CONFIRMED))
        }

    @property
    def disagreements(self) -> dict[str, Disagreement]:
        """The rows without an answer on which the teacher and the model disagree, by their keys, the strongest first.

        Their labels follow any renaming, so two classes that were merged no longer disagree.
        """
        renamed = {
            key: each._replace(
                teacher_labels=self.marking.present_names(each.teacher_labels),
                model_labels=self.marking.present_names(each.model_labels),
            )
            for key, each in self._disagreements.items()
            if key not in self.answers
        }
        return {key: each for key, each in renamed.items() if each.teacher_labels != each.model_labels}

    def is_under_review(self, key: str | None) -> bool:
        """Tell whether a row was offered because the teacher and the model disagree on it, and not by chance."""
        return key in self._disagreements and self._was_random.get(key) is False

    def state(self) -> dict[str, Any]:
        """Take in any changes from outside, and return what the page shows."""
        with self.lock:
            problem = ""
            try:
                self.refresh()
            except (ValueError, OSError) as error:  # as while it is being edited
                problem = f"{error} Nothing is saved until that is mended."
            return screen.describe_session(self) | {"problem": problem}

    def refresh(self) -> None:
        """Take in what another program has written to the labels file."""
        was_unreadable, self._is_unreadable = self._is_unreadable, True
        has_changed = self.file.reload()
        self._is_unreadable = False
        if has_changed or was_unreadable:
            self._take_in()
            self.notice = f"Took in changes that were made to {self.file.path.name} from outside."
            if self.desk.shown is None or not self._has_row(self.desk.shown):
                self._show(self._find_next())

    def record_of(self, key: str) -> Record:
        """Return a row's record in the labels file, or a new one if it has none yet."""
        if not self._has_row(key):
            raise ValueError("That text is no longer in the file.")
        return self._records.get(key) or self.file.new_record(key, self._was_random.get(key, False))

    def marks_of(self, key: str) -> list[Mark]:
        """Give what the page shows as chosen for a row, which is what Enter will save."""
        return self.desk.drafts[key] if key in self.desk.drafts else self.marking.marks(self.record_of(key))

    def why_too_long(self, record: Record) -> str:
        """Say why a text can have no label, or nothing if it can. One such example would stop every fit."""
        length, limit = max(map(len, self.file.text_of(record))), self.kind.max_characters
        return f"This text has {length:,} characters, and a model reads {limit:,}. Skip it." if length > limit else ""

    # The user's actions.

    def mark(self, key: str, marks: list[Mark]) -> str:
        """Change a row's marks, without saving them."""
        record, earlier = self.record_of(key), self.marks_of(key)
        label = self.marking.check(self.marking.label(marks), record)
        marks = self.marking.marks(record | {LABEL: label})
        if marks == earlier:
            return ""
        added = [mark for mark in marks if mark not in earlier]
        removed = [mark for mark in earlier if mark not in marks]
        description = f"{'marking' if added else 'removing'} {self.marking.say_marks(added or removed, record)}"
        desk = self.desk.with_draft(key, None if marks == self.marking.marks(record) else marks)
        self._do(description, replace(desk, classes=self.classes.add(mark[LABEL] for mark in marks)))
        return f"Not saved yet: {description}."

    def answer(self, key: str, label: Any = None, status: str | None = None) -> str:
        """Save a row's answer. A second answer for one text takes the place of the first, but Skip never does."""
        if status not in (None, SKIPPED, NONE_FITS):
            raise ValueError(f"There is no status {status!r}.")
        earlier = self.record_of(key)
        if status == SKIPPED and key in self.answers:
            return self.keep(key)
        if status != SKIPPED and (reason := self.why_too_long(earlier)):
            raise ValueError(reason)
        if status == NONE_FITS and not self.kind.single_label:
            label, status = [], None
        record = self._answered(earlier, None if status else self.marking.check(label, earlier), status)
        was = f", in place of {self.marking.say(earlier)}" if key in self.answers else ""
        description = f"{name_row(record)}: {self.marking.say(record)}{was}"
        self._do(description, self.desk.with_draft(key, None), {key: record}, moves_on=True)
        return f"Saved: {description}."

    def keep(self, key: str, confirm: bool = False) -> str:
        """Leave an opened answer as it was saved. With `confirm`, a doubt about it stays quiet from now on.

        On a disagreement that has no answer, this leaves the teacher's label, and goes back to the usual rows.
        """
        record = self.record_of(key)
        if key not in self.answers and self.is_under_review(key):
            self._show(self._find_usual_row())
            return "Left the disagreements. They are still under Review."
        if key not in self.answers:
            raise ValueError("This text has no answer to keep.")
        kept = f"{name_row(record)} as {self.marking.say(record)}"
        self._passed_over.add(key)
        desk = self.desk.with_draft(key, None)
        if confirm and key in self.doubts:
            self._do(f"confirming {kept}", desk, {key: record | {CONFIRMED: True}}, moves_on=True)
            return f"Confirmed {kept}."
        if key in self.desk.drafts:
            self._do(f"dropping the changes to {name_row(record)}", desk, moves_on=True)
        else:
            self._show(self._find_next())
        return f"Kept {kept}."

    def open(self, key: str) -> str:
        """Show a row, as when it is chosen under Review."""
        record = self.record_of(key)
        if key in self.disagreements:
            self._was_random[key] = False
        self._show(key)
        return f"Opened {name_row(record)}."

    def tick(self, key: str, is_ticked: bool) -> str:
        """Say whether one of a topic's typical rows is to get its name."""
        description = f"{'ticking' if is_ticked else 'unticking'} {name_row(self.record_of(key))}"
        unticked = self.desk.unticked - {key} if is_ticked else self.desk.unticked | {key}
        self._do(description, replace(self.desk, unticked=unticked), view="topics")
        return ""

    def name_topic(self, topic: int, keys: list[str], name: str) -> str:
        """Label those of a topic's rows that the user has seen and left ticked. `a;b` may be two labels."""
        keys = [key for key in keys if key not in self.answers and key not in self.desk.unticked]
        ticked = {key: self.record_of(key) for key in keys}
        records = {key: record for key, record in ticked.items() if not self.why_too_long(record)}
        if self.kind.has_spans or not records:
            raise ValueError("No text without an answer is ticked.")
        names = [name] if self.kind.single_label else name.split(";")
        marks = [{LABEL: self.classes.spell(each)} for each in names if each.strip() or len(names) == 1]
        label = self.marking.label(marks)
        desk = replace(self.desk, named_topics=self.desk.named_topics | {topic})
        for key in records:
            desk = desk.with_draft(key, None)
        description = f"{len(records)} texts of a topic as {', '.join(mark[LABEL] for mark in marks)}"
        rows = {key: self._answered(record, label, None) for key, record in records.items()}
        self._do(description, desk, rows, view="topics", moves_on=self.desk.shown in rows)
        return f"Saved: {description}."

    def add(self, name: str) -> str:
        """Add a class."""
        self._do(f"adding the class {self.classes.spell(name)}", replace(self.desk, classes=self.classes.add([name])))
        return f"Added the class {self.classes.spell(name)}."

    def rename(self, old: str, new: str) -> str:
        """Rename a class in every answer and draft. If another class has the new name, the two merge."""
        classes, new = self.classes.rename(old, new)
        marking = self.marking
        rows = {
            key: record | {LABEL: marking.label(rename_marks(marking.marks(record), old, new))}
            for key, record in self.answers.items()
            if old in marking.names(record)
        }
        drafts = {key: rename_marks(marks, old, new) for key, marks in self.desk.drafts.items()}
        verb = f"merged {old} into {new}" if new in self.classes.names and new != old else f"renamed {old} to {new}"
        self._do(verb, replace(self.desk, classes=classes, drafts=drafts), rows, view=None)
        return f"Saved: {verb}."

    def delete(self, name: str) -> str:
        """Delete a class that no answer has, with any marks of it that are not saved."""
        if any(name in self.marking.names(record) for record in self.answers.values()):
            raise ValueError(f"Some text has the class {name}. Merge it into another, or correct those texts first.")
        desk = replace(self.desk, classes=self.classes.without(name))
        for key in filter(self._has_row, self.desk.drafts):
            marks = [mark for mark in desk.drafts[key] if mark[LABEL] != name]
            desk = desk.with_draft(key, None if marks == self.marking.marks(self.record_of(key)) else marks)
        self._do(f"deleting the class {name}", desk, view=None)
        return f"Deleted the class {name}."

    def undo(self, back_to: int | None = None) -> str:
        """Take back the last step. With `back_to`, forget every step since the history had that `count`."""
        history = self.history
        if back_to is not None:
            while history.done and history.done[-1].number > back_to:
                self.undo()
            history.undone = [step for step in history.undone if step.number <= back_to]
            return ""
        self.view = None
        if not history.done:
            return "There is nothing to undo. An answer from an earlier run can be corrected under Review."
        step = replace(history.done[-1], after=self.desk)  # so that a redo brings back this very screen
        if not self._replay(step.reverse()):
            return f"Cannot undo {history.done.pop().description}, since that was changed in the file."
        history.done.pop()
        history.undone.append(step)
        return f"Undid {step.description}."

    def redo(self) -> str:
        """Make the last undone step again."""
        history = self.history
        self.view = None
        if not history.undone:
            return "There is nothing to redo."
        if not self._replay(history.undone[-1]):
            return f"Cannot redo {history.undone.pop().description}, since that was changed in the file."
        history.done.append(history.undone.pop())
        return f"Redid {history.done[-1].description}."

    # What the model's thread hands in.

    def take_picks(self, picks: dict[str, bool]) -> list[str]:
        """Queue the model's picks behind the text that is shown, and return the keys of the texts to come.

        `picks` tells of each row whether it was drawn at random. The text that is shown keeps that as it was.
        """
        with self.lock:
            kept = {key: mark for at, (key, mark) in enumerate(self.queue.items()) if not at or key in self._records}
            self.queue = kept | picks | kept
            return [key for key in self.queue if key in self.file.rows]

    def take_guesses(self, guesses: dict[str, list[dict[str, Any]]]) -> None:
        """Take the model's guesses. The guess for the text that is shown never changes under the user's hand."""
        with self.lock:
            self.guesses = guesses | {key: old for key, old in self.guesses.items() if key == self.desk.shown}

    def take_doubts(self, reasons: Mapping[str, str], records: Sequence[Record]) -> None:
        """Take the model's doubts.

        Each is about a label in the `records` that were learned from, and ends when that changes.
        """
        label_of = {self.file.key_of(record): record[LABEL] for record in records}
        self._doubts = {key: (reason, label_of.get(key)) for key, reason in reasons.items()}

    def take_disagreements(self, disagreements: Sequence[Disagreement]) -> None:
        """Take the teacher's labels that the model contradicts. A file of checks has no rows for them."""
        keyed = {text_key(each.text): each for each in disagreements}
        with self.lock:
            self._disagreements = {key: each for key, each in keyed.items() if key in self.file.taught_rows}
            self.version += 1  # the page asks for the list under Review again

    # Steps.

    def _answered(self, record: Record, label: Any, status: str | None) -> Record:
        answered = record | {LABEL: label, STATUS: status}
        if CONFIRMED in record and label != record[LABEL]:
            answered[CONFIRMED] = None
        if self.file.draws:
            answered[KNOWN_CLASSES] = stamp_of(map(code_of, [*self.classes.names, *self.marking.names(answered)]))
        return answered

    def _do(
        self,
        description: str,
        desk: Desk,
        records: Mapping[str, Record] | None = None,
        view: View | None = "label",
        moves_on: bool = False,
    ) -> None:
        """Make a step, which leaves this `desk` and these `records`."""
        before = self.desk
        rows = {key: (self._records.get(key), record) for key, record in (records or {}).items()}
        self._apply(rows, self._with_undone_answers(desk, rows))
        if moves_on:
            self._show(self._find_next())
        self.history.add(Step(self.history.count + 1, description, before, self.desk, rows, view))

    def _with_undone_answers(self, desk: Desk, rows: Mapping[str, Any]) -> Desk:
        """Keep the undone answers of other rows as their drafts, since a new step ends all redoing."""
        answers = (step.rows for step in reversed(self.history.undone) if step.view == "label")
        latest = {key: record for own in answers for key, (_, record) in own.items()}
        for key, record in latest.items():
            is_taken = key == desk.shown or key in rows or key in desk.drafts or key in self.answers
            if record and not is_taken and (names := self.marking.names(record)):
                desk = replace(desk.with_draft(key, self.marking.marks(record)), classes=desk.classes.add(names))
        return desk

    def _replay(self, step: Step) -> bool:
        """Make a step again, or its reverse, unless one of its rows has been changed from outside."""
        if any(answer_in(self._records.get(key)) != answer_in(before) for key, (before, _) in step.rows.items()):
            return False
        self._apply(step.rows, replace(step.after, shown=self.desk.shown))
        shown = step.after.shown
        self._show(shown if shown and self._has_row(shown) else self._find_next())
        self.view = step.view
        return True

    def _apply(self, rows: Mapping[str, tuple[Record | None, Record | None]], desk: Desk) -> None:
        if rows:
            self.file.write(self._changed_records(rows))
        has_changed = rows or desk.classes != self.classes
        self.desk = desk
        self.notice = ""
        if has_changed:  # a mark alone gives the model nothing to learn
            self._take_in()

    def _changed_records(self, rows: Mapping[str, tuple[Record | None, Record | None]]) -> list[Record]:
        """Return the file's records after a step.

        The user's own cells stay as they are now, and a row that has some is never removed.
        """
        records = []
        for record in self.file.records:
            if (key := self.file.key_of(record)) not in rows:
                records.append(record)
                continue
            before, after = rows[key]
            has_notes = any(cell for title, cell in record.items() if title not in (*(before or ()), KIND))
            if after or has_notes:
                answer = {title: cell for title, cell in (after or {LABEL: None}).items() if title in _ANSWER_CELLS}
                kept = {title: cell for title, cell in record.items() if title in answer or title not in _ANSWER_CELLS}
                records.append(kept | answer)
        return records + [after for key, (_, after) in rows.items() if after and key not in self._records]

    def _take_in(self) -> None:
        file = self.file
        self.answers = {file.key_of(record): record for record in file.records if any(answer_in(record))}
        # The blank row with which `suggest` asks for a check again must not hide the answer.
        self._records = {file.key_of(record): record for record in file.records} | self.answers
        labels = (record[LABEL] for record in self.answers.values() if not is_blank(record[LABEL]))
        classes = self.classes.add(name for label in labels for name in self.kind.names_in(label))
        self.desk = replace(self.desk, classes=classes)
        file.write_classes(classes)
        self.older_checks = check_progress.find_older_checks(self.marking, self.answers) if file.draws else []
        # Rows that `suggest` has added come first.
        listed = {key: bool(record[RANDOM]) for key, record in self._records.items() if key not in self.answers}
        self.queue = listed | self.queue | listed
        self.version += 1
        with self.lock:
            self.lock.notify_all()

    # Which text is shown.

    def _has_row(self, key: str) -> bool:
        return key in self._records or key in self.file.rows or key in self.file.taught_rows

    def _find_next(self) -> str | None:
        """Return the key of the row to show next, or None if all have answers. One disagreement leads to the next."""
        if self.is_under_review(self.desk.shown) and (disputed := next(iter(self.disagreements), None)):
            self._was_random[disputed] = False
            return disputed
        return self._find_usual_row()

    def _find_usual_row(self) -> str | None:
        """Return the key of the next row, apart from the disagreements that wait under Review.

        Older checks and rows with drafts come before the queue. Until the model fills that, rows come at random.
        """
        self.queue = {key: mark for key, mark in self.queue.items() if key not in self.answers and self._has_row(key)}
        again = [key for key in self.older_checks if key not in self._passed_over]
        begun = [key for key in self.desk.drafts if key not in self.answers and self._has_row(key)]
        if waiting := [key for key in [*again, *begun, *self.queue] if not self.is_under_review(key)]:
            return waiting[0]
        keys = list(self.file.rows)
        order = keys if self.file.draws else [*keys[::RANDOM_ONE_IN], *keys]
        return next((key for key in order if key not in self.answers and not self.is_under_review(key)), None)

    def _show(self, key: str | None) -> None:
        if key is not None and key not in self.answers:
            # It comes back if the user opens another, and keeps the way in which it was first offered.
            is_random = self._was_random.setdefault(key, self.queue.get(key, True))
            if not self.is_under_review(key):  # such a row waits under Review instead
                self.queue = {key: is_random} | self.queue
        if key != self.desk.shown:
            self.turn += 1
        self.desk = replace(self.desk, shown=key)
