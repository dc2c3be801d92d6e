"""Answering a whole table, in a way that survives interruption and spreads over processes."""

import json
import os
import shutil
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from batchicl.app.answering.columns import ERROR, OutputColumns
from batchicl.app.teaching.cascade import Cascade
from batchicl.data.columns import naming_columns
from batchicl.data.highlighting import Highlighted
from batchicl.data.labelled import texts_of
from batchicl.data.table import Row, Table, is_blank
from batchicl.data.writing import CellRows, batched, unused_names, write_table
from batchicl.task.inputs import as_several, format_list
from batchicl.task.spelling import shorten
from batchicl.task.template import Fields
from batchicl.utils.disk_cache import DiskCache
from batchicl.utils.files import hold_lock, put_in_place
from batchicl.utils.hashing import digest_of, package_digest
from batchicl.utils.log import Log
from batchicl.utils.progress import progress_bar


@dataclass(frozen=True)
class ProcessGroup:
    device: Any
    rank: int = 0
    size: int = 1

    def gather(self, value: Any) -> list[Any]:
        """Every process's value, by rank. They need no shared disk."""
        values = [value] * self.size
        if self.size > 1:
            from torch.distributed import all_gather_object

            all_gather_object(values, value)
        return values


@contextmanager
def join_processes(device: str | None) -> Iterator[ProcessGroup]:
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        yield ProcessGroup(device)
        return
    if device not in (None, "cpu", "cuda"):
        raise ValueError("Under torchrun each process takes a device of its own: pass --device cpu or cuda, or none.")
    import torch

    on_gpu = device == "cuda" or (device is None and torch.cuda.is_available())
    if on_gpu and (wanted := int(os.environ["LOCAL_WORLD_SIZE"])) > (gpus := torch.cuda.device_count()):
        raise ValueError(f"torchrun started {wanted} processes on this machine, which has {gpus} GPUs.")
    torch.distributed.init_process_group("gloo")  # only answers are exchanged, and those are on the CPU
    try:
        device = f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu"
        yield ProcessGroup(device, torch.distributed.get_rank(), torch.distributed.get_world_size())
    finally:
        torch.distributed.destroy_process_group()


class Journal:
    """A record that describes the job, and then one for each page of rows, in order."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.draft = folder / "draft"
        self.log = Log(folder / "journal.jsonl")
        self.pages = 0

    @classmethod
    @contextmanager
    def open(cls, folder: Path, job: dict[str, Any], restart: bool) -> Iterator["Journal"]:
        """It is removed once the job is done, or if it fails with nothing done."""
        folder.mkdir(mode=0o700, exist_ok=True)  # the draft holds what may be a private file's rows
        journal = cls(folder)
        try:
            with hold_lock(folder / "lock", f"Another process is working in {folder}. Wait, or choose another output."):
                journal._resume(json.loads(json.dumps({"the version of batchicl": package_digest()} | job)), restart)
                try:
                    yield journal
                    journal.pages = 0
                finally:
                    journal.draft.unlink(missing_ok=True)  # after a full disk, this gives the room back
                    if not journal.pages:
                        journal.log.path.unlink()
        finally:
            with suppress(OSError):  # it is not empty
                folder.rmdir()

    def append(self, page: dict[str, Any]) -> None:
        self.log.append(page)
        self.pages += 1

    def read(self) -> Iterator[Any]:
        return islice(self.log, 1, None)

    def _resume(self, job: dict[str, Any], restart: bool) -> None:
        self.pages = 0 if restart else sum(1 for _ in self.read())
        if not self.pages:
            self.log.path.unlink(missing_ok=True)
            self.log.append(job)
        earlier = next(iter(self.log))
        if changed := [name for name, value in job.items() if earlier.get(name) != value]:
            raise ValueError(
                f"{self.folder} holds an unfinished job, but since then these changed: {', '.join(changed)}. "
                "Change them back to resume it, or add --restart."
            )


# A page is what the journal keeps at a time. It is the same on all hardware and for any number of processes,
# so that a job can resume on others, with equal batches.
PAGE_ROWS, STUDENT_PAGE_ROWS = 128, 4_096
LONG_SECONDS = 3_600
SPAN_COLUMNS = ("document", "text", "label", "start", "end", "score")
_REMARKS = {
    "empty": "had no text, and got no prediction",
    "abstained": "{were} not sure enough, and got no prediction",
    "unfinished": "ran out of tokens before the answer ended",
    "failed": f"got no answer, and the column {ERROR!r} says why",
}


@dataclass(frozen=True)
class Job:
    table: Table
    columns: list[int]
    path: Path | None
    """None is standard output."""
    format: str
    identity: dict[str, Any]
    """All that the answers depend on, by names that the user knows."""
    restart: bool
    progress: bool
    verbatim: bool = False
    """Whether texts are taken just as the file has them, as offsets need."""
    page_rows: int = PAGE_ROWS
    hint: str | None = None
    """What to say if the job is going to be long."""
    cache: DiskCache = field(default_factory=DiskCache)
    """For the journal of a job that has no output file."""

    def run(self, group: ProcessGroup, prepare: Callable[[], OutputColumns]) -> None:
        if any(other != self.identity for other in group.gather(self.identity)):
            raise ValueError("The processes have different files, settings or models. Give each node the same.")
        with self._open_journal() if group.rank == 0 else nullcontext() as journal:
            done = group.gather(journal and journal.pages)[0]
            if done and journal:
                print(f"Resuming after {min(done * self.page_rows, self.table.count):,} rows.", file=sys.stderr)
            try:
                output = prepare()
                self._answer(group, output, journal, done)
                if journal:
                    self._publish(output, journal)
            except OSError as error:
                if isinstance(error, BrokenPipeError) or not journal:
                    raise
                remedy = f"Finished rows are kept in {journal.folder}; run the command again to resume."
                raise OSError(f"{error}. {remedy}") from error

    @contextmanager
    def _open_journal(self) -> Iterator[Journal]:
        with ExitStack() as stack:
            if self.path:
                folder = self.path.with_name(self.path.name + ".partial")
            else:
                jobs = self.cache.open_folder("jobs") or Path(stack.enter_context(TemporaryDirectory()))
                folder = jobs / digest_of(self.identity)
            yield stack.enter_context(Journal.open(folder, self.identity, self.restart))

    def _answer(self, group: ProcessGroup, output: OutputColumns, journal: Journal | None, done: int) -> None:
        pages = islice(batched(self.table.rows(), self.page_rows), done, None)
        left = max(0, self.table.count - done * self.page_rows)
        start = time.monotonic()
        count = 0
        hint = self.hint if journal else None
        with progress_bar(left, "Predicting", "row", enabled=self.progress and group.rank == 0) as bar:
            for turn in batched(pages, group.size):
                answered = None
                if group.rank < len(turn):
                    rows = turn[group.rank]
                    texts = self._texts(turn[group.rank])
                    answered = {
                        "texts": self._digest(rows, texts),
                        "numbers": [row.number for row in rows],
                        "answers": output(texts),
                    }
                for page in group.gather(answered)[: len(turn)]:
                    if journal:
                        journal.append(page)
                    bar.update(len(page["answers"]))
                    count += len(page["answers"])
                if hint and (seconds := (time.monotonic() - start) / count * (left - count)) > LONG_SECONDS:
                    print(f"\nThis will take about {seconds / 3_600:.1f} hours more. {hint}", file=sys.stderr)
                    hint = None

    def _texts(self, rows: list[Row]) -> list[Fields]:
        return [tuple(texts_of(row, self.columns, self.table, self.verbatim)) for row in rows]

    def _digest(self, rows: list[Row], texts: list[Fields]) -> str:
        return digest_of([row.number for row in rows], texts)

    def _span_rows(self, answered: Iterator[list[Any]]) -> Iterator[list[Any]]:
        """A row for each span, and one for each document that has an error."""
        named_at = naming_columns(self.table)
        width = len(self.table.columns)
        for (part, number), cells in zip(self.table.origins(), answered, strict=True):
            place = [part.name, number] if self.table.parts else [number]
            names = [cells[at] for at in named_at if not is_blank(cells[at])] or place
            document = names[0] if len(names) == 1 else ": ".join(map(str, names))
            (spans, *error) = cells[width:]
            for span in [{}] if any(error) else spans or ():
                yield [document, *map(span.get, SPAN_COLUMNS[1:]), *error]

    def _write_rows(self, path: Path, columns: list[str], new_types: Sequence[Any], rows: CellRows) -> None:
        """Write the rows and columns that the input has, with the answers beside them."""
        table = self.table
        titles = table.without_derived(columns)
        types = [*(table.types or [None] * len(table.without_derived(table.columns))), *new_types]

        def all_rows() -> Iterator[list[Any]]:
            return map(table.without_derived, table.with_extra_headers(rows(), len(columns)))

        write_table(path, self.format, titles, types, all_rows)

    def _publish(self, output: OutputColumns, journal: Journal) -> None:
        has_errors = any(error for page in journal.read() for *_, error in page["answers"])

        def rows() -> Iterator[list[Any]]:
            answers = journal.read()
            count = 0
            for page in batched(self.table.rows(), self.page_rows):
                answer: dict[str, Any] = next(answers, {})
                if answer.get("texts") != self._digest(page, self._texts(page)):
                    count = -1
                    break
                count += len(page)
                for row, (values, _, error) in zip(page, answer["answers"], strict=True):
                    yield row.cells + values + ([error] if has_errors else [])
            if count != self.table.count:
                raise ValueError(f"{self.table.name} changed while the job ran. Run it again with --restart.")

        names, types = zip(
            *(column[:2] for column in output.columns), *([(ERROR, None)] if has_errors else []), strict=True
        )
        columns = self.table.columns + unused_names(names, self.table.columns)
        width = len(self.table.columns)
        if self.format == "html":
            texts = (text for page in batched(self.table.rows(), self.page_rows) for (text,) in self._texts(page))
            Highlighted(zip(texts, (cells[width] for cells in rows()), strict=True)).save(journal.draft)
        elif self.verbatim and self.format in ("csv", "tsv", "xlsx"):
            header = [*SPAN_COLUMNS, *([ERROR] if has_errors else [])]
            write_table(journal.draft, self.format, header, [], lambda: self._span_rows(rows()))
        else:
            self._write_rows(journal.draft, columns, types, rows)
        if self.path:
            put_in_place(journal.draft, self.path)
        else:
            with journal.draft.open("rb") as draft:
                shutil.copyfileobj(draft, sys.stdout.buffer)
            sys.stdout.flush()
        what = "the spans of " if self.verbatim else ""
        print(f"Wrote {what}{self.table.count:,} rows to {self.path or 'standard output'}.", file=sys.stderr)
        _remark(journal, self.table)
        if output.sample:
            _report_counts(journal, output.sample.describe_unfamiliar(output.predictor))
        if isinstance(cascade := output.predictor, Cascade):
            at = [column.name for column in output.columns].index("answered_by")
            counts = Counter(values[at] for page in journal.read() for values, _, _ in page["answers"])
            print(cascade.describe_saving(counts["lm"], counts["student"]), file=sys.stderr)


def _report_counts(journal: Journal, new_topics: str | None) -> None:
    answers = (values[0] for page in journal.read() for values, _, _ in page["answers"] if values[0] is not None)
    counts = Counter(label for answer in answers for label in as_several(answer))
    listed = format_list([f"{shorten(str(label))} {count:,}" for label, count in counts.most_common()])
    print(f"Answers: {listed or 'none'}. For shares with intervals, see batchicl summarise.", file=sys.stderr)
    if new_topics:
        print(f"{new_topics} batchicl summarise shows them.", file=sys.stderr)


def _remark(journal: Journal, table: Table) -> None:
    counts = dict.fromkeys(_REMARKS, 0)
    first: dict[str, list[int]] = {kind: [] for kind in _REMARKS}
    for page in journal.read():
        for number, (_, remark, _) in zip(page["numbers"], page["answers"], strict=True):
            if remark:
                counts[remark] += 1
                first[remark] += [number] if counts[remark] <= 6 else []
    for kind, count in counts.items():
        if count:
            remark = _REMARKS[kind].format(were="was" if count == 1 else "were")
            print(f"{count:,} of them {remark} ({table.list_rows(first[kind])}).", file=sys.stderr)
