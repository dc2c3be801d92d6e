"""`ChatTeacher`, a chat model behind any OpenAI-compatible address, as a teacher or as a function to labels."""

import operator
import os
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import PureWindowsPath
from statistics import fmean
from typing import TYPE_CHECKING, Any

from batchicl.app.teaching.briefing import Answer, Brief, Question
from batchicl.app.teaching.chat_prompt import ChatPrompt, UnreadableReplyError
from batchicl.app.teaching.kept_answers import KeptAnswers
from batchicl.task.inputs import WrongTypeError, as_list, check_labels, field_names, read_texts
from batchicl.task.origins import PERSON
from batchicl.utils import extras
from batchicl.utils.disk_cache import DiskCache
from batchicl.utils.hashing import digest_of
from batchicl.utils.progress import progress_bar

if TYPE_CHECKING:
    from batchicl.app.teaching.chat_failures import Failure

# A reply may take this many seconds by default, which leaves a model time to think. It is a rough choice.
TIMEOUT = 120.0
# This many requests are under way at once by default. It is a rough choice that few rate limits mind.
CONCURRENCY = 4
# Each request under way takes a thread and a connection, and the client's pool has room for this many.
MAX_CONCURRENCY = 100
# A token has about this many bytes of UTF-8, and a chat template adds about as many tokens to each message. These
# rules of thumb serve only for the announcement.
BYTES_PER_TOKEN = 4
TOKENS_PER_MESSAGE = 4


class ChatTeacher:
    """A chat model behind an OpenAI-compatible address labels texts, for `learn_from` or as a function.

    Each request holds one text, and goes only to `base_url`. Each answer is kept in the disk cache as it arrives, so
    the same question is never sent twice. This needs `pip install 'batchicl[teacher]'`.

    Args:
        model: The model's name on the server. It is saved as the source of the teacher's labels.
        base_url: The server's address, which usually ends in /v1. There is no default.
        guidelines: How to label, at any length. It is sent with the instruction and the classes' descriptions.
        classes: The labels, or a dict with a description of each. With them, the teacher is a function from a list of
            texts to their labels. `learn_from` does not need them.
        instruction: What the task is, in place of any instruction that the task has.
        multi_label: Whether the function gives each text a list of labels. `learn_from` goes by the task.
        api_key_env: The name of the environment variable with the key. By default that is BATCHICL_TEACHER_KEY, and
            no key is sent if it is not set.
        timeout: The seconds to wait for a reply.
        concurrency: The most requests that are under way at once.
        request_options: More fields for each request, such as `{"max_tokens": 50}`.
        cache_dir: Where the disk cache is kept, as in `from_pretrained`.
        disk_cache: Whether to keep the answers on disk.
        progress: Whether to show a progress bar for long work.

    Example:
        >>> teacher = ChatTeacher("some-model", base_url="http://localhost:8080/v1")
    """

    reads_examples = True

    def __init__(
        self,
        model: str,
        base_url: str,
        *,
        guidelines: str = "",
        classes: Sequence[Any] | Mapping[Any, str] | None = None,
        instruction: str = "",
        multi_label: bool = False,
        api_key_env: str | None = None,
        timeout: float = TIMEOUT,
        concurrency: int = CONCURRENCY,
        request_options: Mapping[str, Any] | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        disk_cache: bool = True,
        progress: bool = True,
    ) -> None:
        extras.require("teacher")
        from batchicl.app.teaching.chat_address import ChatAddress
        from batchicl.app.teaching.chat_endpoint import ChatEndpoint

        options = dict(request_options or {})
        _check_request(model, timeout, operator.index(concurrency), options)
        if not (isinstance(guidelines, str) and isinstance(instruction, str)):
            raise WrongTypeError("guidelines and instruction are strings. For a file, pass its text.")
        self._endpoint = ChatEndpoint(ChatAddress(base_url, api_key_env), model, timeout, concurrency, options)
        self._guidelines = guidelines.strip()
        self._classes = () if classes is None else _checked_classes(classes)
        self._descriptions = dict(classes) if isinstance(classes, Mapping) else {}
        self._instruction = instruction
        self._multi_label = multi_label
        self._cache = DiskCache(cache_dir, disk_cache)
        self._progress = progress
        self._kept: dict[str, KeptAnswers] = {}
        self._failures: list[Failure] | None = None

    def __repr__(self) -> str:
        return f"ChatTeacher({self._endpoint.model!r}, base_url={self._endpoint.address.url!r})"

    @property
    def name(self) -> str:
        """The name is the source of this teacher's labels. It is the model's name, without any folders of a path."""
        model = self._endpoint.model
        path = PureWindowsPath(model)  # which reads both kinds of slash
        name = path.name if path.root and path.name else model
        return f"{name} (a model)" if name == PERSON else name

    def __call__(self, texts: Any) -> list[Any]:
        """Return each text's label, or its list of labels. A text gets None if no class fits or no answer came."""
        if not self._classes:
            raise ValueError(
                "This teacher knows no classes. Pass it to model.learn_from(teacher, texts), which tells it the task, "
                "or make it with ChatTeacher(..., classes=[...])."
            )
        given = as_list(texts, "texts")
        fields = tuple(field_names(given))
        read = read_texts(given, fields)
        brief = Brief("", fields, self._classes, tuple(map(str, self._classes)), {}, self._multi_label)
        asked = [text for text in read if any(text)]
        label_of = {}
        for text, answer in zip(asked, self.ask(brief, [Question(text) for text in asked]), strict=True):
            if answer is not None:
                labels = [self._classes[index] for index in answer]
                label_of[text] = labels if self._multi_label else labels[0]
        return [label_of.get(text) for text in read]

    def announce(self, brief: Brief, candidates: Sequence[Question], calls: int) -> str:
        """Return a sentence on how many rows and tokens will be sent, and where. This sends nothing."""
        prompt = self._prompt_for(brief)
        sizes = [_estimate_tokens(prompt, question) for question in candidates]
        tokens = int(float(f"{calls * fmean(sizes or [0]):.2g}"))
        examples = ", each with some of your examples" if any(question.examples for question in candidates) else ""
        return (
            f"Sending up to {calls:,} rows{examples}, or about {tokens:,} tokens in all, to {self._endpoint.model!r} "
            f"at {self._endpoint.address.describe()}."
        )

    def ask(self, brief: Brief, questions: Sequence[Question]) -> list[Answer]:
        """Return an answer for each question, and send only those that have no kept answer. `learn_from` calls this."""
        from batchicl.app.teaching.chat_failures import Cause, Failure

        prompt = self._prompt_for(brief)
        kept = self._kept_for(prompt)
        digests = [digest_of(prompt.messages(question)) for question in questions]
        pairs = zip(digests, questions, strict=True)
        unanswered = {digest: question for digest, question in pairs if digest not in kept.by_question}
        self._endpoint.has_worked |= bool(kept.by_question)

        showing = progress_bar(len(unanswered), "Asking the teacher", "text", enabled=self._progress, leave=False)
        with self.one_warning() as failures, showing as bar:

            def receive(digest: str, reply: str | Failure) -> None:
                bar.update()
                if isinstance(reply, Failure):
                    return failures.append(reply)
                try:
                    kept.add(digest, prompt.read(reply))
                except UnreadableReplyError:
                    failures.append(Failure(Cause.MALFORMED))

            if unanswered:
                conversations = ((digest, prompt.messages(question)) for digest, question in unanswered.items())
                self._endpoint.ask(conversations, prompt.schema, receive)
        return [kept.by_question.get(digest) for digest in digests]

    def check(self, brief: Brief) -> None:
        """Raise an error if the server is plainly out of reach, unless kept answers may do. This sends no text."""
        if not self.kept_answers(brief).by_question:
            self._endpoint.check()

    def kept_answers(self, brief: Brief) -> KeptAnswers:
        """Return the answers that this teacher has given for a task, in this run or an earlier one."""
        return self._kept_for(self._prompt_for(brief))

    @contextmanager
    def one_warning(self) -> Iterator[list["Failure"]]:
        """Count the texts that get no answer within this context, and give one warning for them all at its end."""
        if self._failures is not None:
            yield self._failures
            return
        failures = self._failures = []
        try:
            yield failures
        finally:
            self._failures = None
        if failures:  # An error has said enough, and does not get here.
            warnings.warn(self._describe_failures(failures), stacklevel=4)

    def _describe_failures(self, failures: Sequence["Failure"]) -> str:
        counts = Counter(failure.cause.value for failure in failures)
        causes = ", ".join(f"{count:,} {cause}" for cause, count in sorted(counts.items()))
        detail = next((failure.detail for failure in failures if failure.detail), "")
        example = f" ({self._endpoint.address.quote(detail)})" if detail else ""
        return (
            f"The teacher gave no answer for {len(failures):,} of the texts: {causes}{example}. "
            "Those texts get no label, and are asked about again in a rerun."
        )

    def _prompt_for(self, brief: Brief) -> ChatPrompt:
        descriptions = {**brief.descriptions, **self._descriptions}
        own = replace(brief, instruction=self._instruction or brief.instruction, descriptions=descriptions)
        return ChatPrompt(own, self._guidelines)

    def _kept_for(self, prompt: ChatPrompt) -> KeptAnswers:
        endpoint = self._endpoint
        options = sorted(endpoint.request_options.items())
        name = digest_of(endpoint.address.url, endpoint.model, options, prompt.briefing, prompt.schema)
        if name not in self._kept:
            self._kept[name] = KeptAnswers(self._cache, name)
        return self._kept[name]


def _check_request(model: str, timeout: float, concurrency: int, options: Mapping[str, Any]) -> None:
    if not isinstance(model, str) or not model.strip() or "://" in model:
        raise ValueError("The teacher's model is its name on the server, such as some-model, and not the address.")
    if not 0 < timeout < float("inf"):
        raise ValueError(f"The teacher's timeout is a number of seconds above 0, not {timeout!r}.")
    if not 1 <= concurrency <= MAX_CONCURRENCY:
        raise ValueError(f"The teacher's concurrency must be from 1 to {MAX_CONCURRENCY}, not {concurrency}.")
    if taken := sorted(options.keys() & {"messages", "model", "stream"}):
        raise ValueError(f"request_options cannot set {taken[0]!r}, since the teacher sets that itself.")


def _checked_classes(classes: Sequence[Any] | Mapping[Any, str]) -> tuple[Any, ...]:
    """Return the distinct labels in an order of their own, so that the caller's order changes no answer."""
    labels = list(classes) if isinstance(classes, Mapping | set | frozenset) else as_list(classes, "classes")
    check_labels(labels, "classes")
    distinct = tuple(sorted(set(labels), key=str))
    if not distinct or len(set(map(str, distinct))) < len(distinct):
        raise ValueError("classes needs at least one label, and no two labels that are spelled alike.")
    return distinct


def _estimate_tokens(prompt: ChatPrompt, question: Question) -> float:
    sizes = (len(message["content"].encode()) for message in prompt.messages(question))
    return sum(size / BYTES_PER_TOKEN + TOKENS_PER_MESSAGE for size in sizes)
