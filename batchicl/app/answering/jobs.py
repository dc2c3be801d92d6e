"""Answering a whole table, in a way that survives interruption and spreads over processes."""

import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from batchicl.app.answering.columns import ERROR, OutputColumns
from batchicl.app.answering.journal import Journal
from batchicl.app.answering.processes import ProcessGroup
from batchicl.app.answering.remarks import print_remarks
from batchicl.data.columns import naming_columns
from batchicl.data.highlighting import Highlighted
from batchicl.data.labelled import texts_of
from batchicl.data.table import Row, Table, is_blank
from batchicl.data.writing import CellRows, batched, unused_names, write_table
from batchicl.task.template import Fields
from batchicl.utils.disk_cache import DiskCache
from batchicl.utils.files import put_in_place
from batchicl.utils.hashing import digest_of
from batchicl.utils.progress import progress_bar

# A page is what the journal keeps at a time. It is the same on all hardware and for any number of processes, so that a
# job can resume on others, with equal batches. The size is a rough choice.
PAGE_ROWS = 128
# A student is far quicker, so its pages are larger.
STUDENT_PAGE_ROWS = 4_096
SECONDS_AN_HOUR = 3_600
# A job that has this long left to run prints its hint.
LONG_SECONDS = SECONDS_AN_HOUR
# In a spreadsheet, each span is a row with these columns.
SPAN_COLUMNS = ("document", "text", "label", "start", "end", "score")


@dataclass(frozen=True)
class Job:
    """A job answers each row of a table, and writes the table with the answers beside its own columns."""

    table: Table
    columns: list[int]
    """The places of the table's text columns, with one for each field."""
    path: Path | None
    """The output file, or None for standard output."""
    format: str
    identity: dict[str, Any]
    """Everything that the answers depend on, under names that the user knows."""
    restart: bool
    progress: bool
    verbatim: bool = False
    """Whether texts are taken just as the file has them, as offsets need."""
    page_rows: int = PAGE_ROWS
    hint: str | None = None
    """A sentence to print if the job is going to be long."""
    cache: DiskCache = field(default_factory=DiskCache)
    """The cache that keeps the journal of a job that has no output file."""

    def run(self, group: ProcessGroup, prepare: Callable[[], OutputColumns]) -> None:
        """Answer the pages that the journal lacks, and write the output. Only the first process keeps the journal.

        `prepare` fits the model. It is called only once the journal is found to be this job's, since fitting is slow.
        """
        if any(other != self.identity for other in group.gather(self.identity)):
            raise ValueError("The processes have different files, settings or models. Give each node the same.")
        with self._open_journal() if group.rank == 0 else nullcontext() as journal:
            done = group.gather(journal.pages if journal else None)[0]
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
        """Answer the pages after the first `done`. In each turn, every process takes one page."""
        pages = islice(batched(self.table.rows(), self.page_rows), done, None)
        left = max(0, self.table.count - done * self.page_rows)
        start = time.monotonic()
        count = 0
        hint = self.hint if journal else None
        with progress_bar(left, "Predicting", "row", enabled=self.progress and group.rank == 0) as bar:
            for turn in batched(pages, group.size):
                own_page = self._answer_page(turn[group.rank], output) if group.rank < len(turn) else None
                for page in group.gather(own_page)[: len(turn)]:
                    if journal:
                        journal.append(page)
                    bar.update(len(page["answers"]))
                    count += len(page["answers"])
                seconds_left = (time.monotonic() - start) / count * (left - count)
                if hint and seconds_left > LONG_SECONDS:
                    hours = seconds_left / SECONDS_AN_HOUR
                    print(f"\nThis will take about {hours:.1f} hours more. {hint}", file=sys.stderr)
                    hint = None

    def _answer_page(self, rows: list[Row], output: OutputColumns) -> dict[str, Any]:
        """Return the journal's record for one page. Its digest of the texts shows later whether the input changed."""
        texts = self._texts(rows)
        return {"texts": self._digest(rows, texts), "numbers": [row.number for row in rows], "answers": output(texts)}

    def _texts(self, rows: list[Row]) -> list[Fields]:
        return [tuple(texts_of(row, self.columns, self.table, self.verbatim)) for row in rows]

    def _digest(self, rows: list[Row], texts: list[Fields]) -> str:
        return digest_of([row.number for row in rows], texts)

    def _span_rows(self, answered: Iterator[list[Any]]) -> Iterator[list[Any]]:
        """Yield a row for each span, and one for each document that has an error."""
        named_at = naming_columns(self.table)
        width = len(self.table.columns)
        for (part, number), cells in zip(self.table.origins(), answered, strict=True):
            place = [part.name, number] if self.table.parts else [number]
            names = [cells[at] for at in named_at if not is_blank(cells[at])] or place
            document = names[0] if len(names) == 1 else ": ".join(map(str, names))
            spans, *error = cells[width:]
            if any(error):
                spans = [{}]
            for span in spans or ():
                yield [document, *map(span.get, SPAN_COLUMNS[1:]), *error]

    def _write_rows(self, path: Path, columns: list[str], new_types: Sequence[Any], rows: CellRows) -> None:
        """Write the rows and columns that the input has, with the answers beside them."""
        table = self.table
        titles = table.without_derived(columns)
        own_types = table.types or [None] * len(table.without_derived(table.columns))
        types = [*own_types, *new_types]

        def all_rows() -> Iterator[list[Any]]:
            return map(table.without_derived, table.with_extra_headers(rows(), len(columns)))

        write_table(path, self.format, titles, types, all_rows)

    def _answered_rows(self, journal: Journal, has_errors: bool) -> Iterator[list[Any]]:
        """Yield each row's own cells, followed by its answers. Refuse an input that has changed since it was read."""
        changed = f"{self.table.name} changed while the job ran. Run it again with --restart."
        records = journal.read()
        count = 0
        for page in batched(self.table.rows(), self.page_rows):
            record: dict[str, Any] = next(records, {})
            if record.get("texts") != self._digest(page, self._texts(page)):
                raise ValueError(changed)
            count += len(page)
            for row, (values, _, error) in zip(page, record["answers"], strict=True):
                yield row.cells + values + ([error] if has_errors else [])
        if count != self.table.count:
            raise ValueError(changed)

    def _write_draft(self, output: OutputColumns, journal: Journal) -> None:
        """Write the whole output into the journal's folder."""
        has_errors = any(error for page in journal.read() for *_, error in page["answers"])
        error_column = [ERROR] if has_errors else []
        rows = partial(self._answered_rows, journal, has_errors)
        if self.format == "html":
            texts = (text for page in batched(self.table.rows(), self.page_rows) for (text,) in self._texts(page))
            width = len(self.table.columns)
            spans = (cells[width] for cells in rows())
            Highlighted(zip(texts, spans, strict=True)).save(journal.draft)
        elif self.verbatim and self.format in ("csv", "tsv", "xlsx"):
            write_table(journal.draft, self.format, [*SPAN_COLUMNS, *error_column], [], lambda: self._span_rows(rows()))
        else:
            names = [column.name for column in output.columns] + error_column
            types = [column.type for column in output.columns] + [None] * len(error_column)
            self._write_rows(journal.draft, self.table.columns + unused_names(names, self.table.columns), types, rows)

    def _publish(self, output: OutputColumns, journal: Journal) -> None:
        """Put the output in place once it is complete, and report on it."""
        self._write_draft(output, journal)
        if self.path:
            put_in_place(journal.draft, self.path)
        else:
            with journal.draft.open("rb") as draft:
                shutil.copyfileobj(draft, sys.stdout.buffer)
            sys.stdout.flush()
        what = "the spans of " if self.verbatim else ""
        print(f"Wrote {what}{self.table.count:,} rows to {self.path or 'standard output'}.", file=sys.stderr)
        print_remarks(journal, self.table, output)
