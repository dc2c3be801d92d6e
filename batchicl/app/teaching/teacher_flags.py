"""The part of `batchicl fit` that learns from a teacher: its flags, their checks, and the rows to ask about."""

import os
import sys
import warnings
from argparse import ArgumentParser, Namespace
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from batchicl.app.cli.flags import OneFile
from batchicl.app.cli.next_commands import saved_model_flags

if TYPE_CHECKING:
    from batchicl.app.cli.inputs import InputFiles
    from batchicl.app.teaching.chat_teacher import ChatTeacher
    from batchicl.lm_model import LMModel
    from batchicl.task.template import Fields

# These flags mean something only with --teacher. Each is None unless it is given.
_DEPENDENT_FLAGS = (
    "teacher_model",
    "budget",
    "guidelines",
    "teacher_key_env",
    "teacher_timeout",
    "teacher_concurrency",
)


def add_teacher_flags(parser: ArgumentParser) -> None:
    """Add the flags that name a teacher, and say how much to ask it."""
    group = parser.add_argument_group("teacher")
    group.add_argument(
        "--teacher",
        metavar="URL",
        help="send unlabelled rows to this OpenAI-compatible address, and learn its labels; "
        "with --teacher-model NAME and --budget N",
    )
    group.add_argument("--teacher-model", metavar="NAME", help="the model's name on that server")
    group.add_argument("--budget", type=int, metavar="N", help="the most rows to ask about (default: 300)")
    group.add_argument("--guidelines", action=OneFile, type=Path, metavar="FILE", help="how to label, as plain text")
    group.add_argument(
        "--teacher-key-env", metavar="NAME", help="the variable that holds the key (default: BATCHICL_TEACHER_KEY)"
    )
    group.add_argument("--teacher-timeout", type=float, metavar="SECONDS", help="for each reply (default: 120)")
    group.add_argument("--teacher-concurrency", type=int, metavar="N", help="requests at a time (default: 4)")


def teacher_of(flags: Namespace) -> "ChatTeacher | None":
    """Return the teacher that the flags name, or None if they name none. Nothing is sent."""
    if flags.teacher is None:
        for name in _DEPENDENT_FLAGS:
            if getattr(flags, name) is not None:
                raise ValueError(f"--{name.replace('_', '-')} needs a teacher's address, as --teacher URL.")
        return None
    if not flags.teacher_model:
        raise ValueError("--teacher needs the model's name on that server, as --teacher-model NAME.")
    from batchicl.app.teaching.chat_teacher import CONCURRENCY, TIMEOUT, ChatTeacher

    return ChatTeacher(
        flags.teacher_model,
        flags.teacher,
        guidelines=_read_guidelines(flags.guidelines) if flags.guidelines else "",
        api_key_env=flags.teacher_key_env,
        timeout=TIMEOUT if flags.teacher_timeout is None else flags.teacher_timeout,
        concurrency=CONCURRENCY if flags.teacher_concurrency is None else flags.teacher_concurrency,
        cache_dir=flags.cache_dir,
        disk_cache=flags.disk_cache,
        progress=flags.progress,
    )


@dataclass(frozen=True)
class Tuition:
    """A tuition is a teacher with the rows and the budget for it, which are checked before the LM is loaded."""

    teacher: "ChatTeacher"
    rows: "list[Fields]"
    budget: int

    @classmethod
    def prepare(cls, teacher: "ChatTeacher", inputs: "InputFiles") -> "Tuition":
        """Check that the task can have a teacher, find the rows, and see that the teacher is there."""
        from batchicl.app.teaching import lessons
        from batchicl.app.teaching.briefing import Brief
        from batchicl.lm_model import aggregator_for
        from batchicl.task.kinds import LABELLING

        flags, task = inputs.flags, inputs.task
        if task.kind.name not in LABELLING:
            raise ValueError(f"--teacher is for tasks with one or several labels for each text, not {task.kind}.")
        aggregator_for(task, flags.aggregator, inputs.saved, flags.trust_remote_code).check_has_scope("--teacher")
        budget = lessons.BUDGET if flags.budget is None else flags.budget
        lessons.check_budget(budget, task)
        rows = _find_rows(inputs, lessons.CANDIDATES_PER_CALL * budget)
        teacher.check(Brief.of(task))
        return cls(teacher, rows, budget)

    def give(self, model: "LMModel") -> None:
        """Have the fitted model learn from the teacher. If the teacher breaks off, the error says what is kept."""
        from batchicl.app.teaching import lessons
        from batchicl.app.teaching.briefing import Brief

        try:
            record = lessons.learn_from(model, self.teacher, self.rows, self.budget)
        except (OSError, ValueError) as error:
            kept = self.teacher.kept_answers(Brief.of(model.predictor_.task))
            if not kept.by_question:
                raise
            answers = f"Its {len(kept.by_question):,} answers so far"
            if kept.is_on_disk:
                advice = f"{answers} are kept, so a rerun of this command costs no second call for them."
            else:
                advice = f"{answers} are lost, since the disk cache is off or cannot be written."
            raise OSError(f"{error} No model is saved. {advice}") from None
        if record.examination.is_passed and not model.progress:  # Otherwise `learn_from` has said this.
            print(record, file=sys.stderr)


def flags_after_tuition(flags: Namespace) -> Namespace:
    """Return the flags to recommend the next command from.

    They name no teacher, so that a pasted command sends no text. They add to the saved model, since a new fit in its
    place would drop the teacher's labels.
    """
    values = vars(flags) | dict.fromkeys(("teacher", *_DEPENDENT_FLAGS))
    if flags.save and flags.examples:
        values |= saved_model_flags(flags, flags.save) | {"add": True}
    return Namespace(**values)


def _read_guidelines(path: Path) -> str:
    from batchicl.data.text_encoding import find_codec

    guidelines = path.read_text(find_codec(path, None))
    if not guidelines.strip():
        raise ValueError(f"{path} is empty. Leave out --guidelines, or name another file.")
    return guidelines


def _find_rows(inputs: "InputFiles", candidates: int) -> "list[Fields]":
    """Return enough of the unlabelled rows for `learn_from` to find this many `candidates` among them.

    The file is read again, since the task keeps too few rows for a large budget, and none after --add.
    """
    from batchicl.app.cli.reading_texts import read_input
    from batchicl.data.labelled import texts_in
    from batchicl.task.unlabelled import MAX_UNLABELLED, sample_unlabelled

    flags, task = inputs.flags, inputs.task
    texts = iter(task.unlabelled)
    if source := _find_file_of_rows(flags, bool(task.unlabelled)):
        with warnings.catch_warnings(action="ignore"):  # They were given when the task was read.
            table, found = read_input(Namespace(**vars(flags) | {"input": [source]}), task)
        texts = chain(texts, texts_in(table, found))
    examples = set(task.texts)
    # `learn_from` skips further rows, such as those for calibration, so it gets some to spare.
    rows = sample_unlabelled((text for text in texts if text not in examples), candidates + MAX_UNLABELLED)
    if not rows:
        raise ValueError("--teacher has no unlabelled rows to ask about. Name a file of them with --unlabelled FILE.")
    return rows


def _find_file_of_rows(flags: Namespace, has_unlabelled: bool) -> str | None:
    """Name the file of --unlabelled, or else that which the labels were chosen from, or else that of --examples."""
    from batchicl.data.labels_input import find_input

    if flags.unlabelled:
        return None if flags.unlabelled == "none" else flags.unlabelled
    if not flags.examples:
        return None
    if source := find_input(flags.examples):
        return source
    may_have_open_rows = has_unlabelled or flags.add
    return flags.examples if may_have_open_rows and os.path.isfile(flags.examples) else None
