"""A teacher's answers, kept on disk as they arrive so that none is paid for twice."""

import warnings

from batchicl.app.teaching.briefing import Answer
from batchicl.utils.disk_cache import DiskCache
from batchicl.utils.log import Log


class KeptAnswers:
    """These are one teacher's answers for one task, by a digest of each question. They hold no text and no label.

    With the disk cache off, they last only as long as this object.
    """

    def __init__(self, cache: DiskCache, name: str) -> None:
        folder = cache.open_folder("teachers")
        self._log = Log(folder / f"{name}.jsonl") if folder else None
        self.by_question: dict[str, Answer] = {}
        for record in self._log or ():
            if isinstance(record, dict) and record.keys() == {"question", "classes"}:
                classes = record["classes"]
                self.by_question[record["question"]] = None if classes is None else tuple(classes)

    @property
    def is_on_disk(self) -> bool:
        """This is true if another process would find every answer."""
        return self._log is not None

    def add(self, question: str, answer: Answer) -> None:
        """Keep an answer. If the disk fails, the work goes on, since the answer is paid for."""
        self.by_question[question] = answer
        if self._log is None:
            return
        try:
            self._log.append({"question": question, "classes": answer})
        except OSError as error:
            self._log = None
            warnings.warn(f"The teacher's further answers are not kept on disk: {error}", stacklevel=2)
