"""Turns a task into rows whose tokens are exactly those of the whole prompt."""

import warnings
from collections.abc import Sequence

from batchicl.task import Task
from batchicl.template import Fields
from batchicl.wrappers.answers import AnswerTokens
from batchicl.wrappers.engine import Engine
from batchicl.wrappers.layout import ChatLayout, DocumentLayout, Shot
from batchicl.wrappers.rows import Row
from batchicl.wrappers.tokenizer import Tokens, common_prefix

# Texts are measured apart from their prompt, and RoBERTa-like models lose two positions.
SPARE_TOKENS = 8
# No more of a text than this can matter, which bounds the work of cutting a huge one.
MAX_CHARACTERS_PER_TOKEN = 32


class Prompter:
    def __init__(self, engine: Engine, task: Task, order: Sequence[int]) -> None:
        self.tokenizer, self.task = engine.tokenizer, task
        self.window = engine.backbone.window
        self._blank: Fields = ("",) * len(task.template.fields)
        self.layout = self._layout(engine)
        self.answers = AnswerTokens(self.tokenizer, self.layout, task.wordings)

        longest_label = max(map(len, self.answers.labels), default=0)
        frame = self.tokenizer.count(self.layout.prompt([(self._blank, "")], self._blank))
        room = self.window - frame - 2 * longest_label - SPARE_TOKENS
        if room < 8:
            raise ValueError(
                f"The instruction, template and labels leave no room for text in the model's {self.window} "
                "positions. Shorten them, or pass list_labels=False."
            )
        shots = self._cut_examples(room // 2)
        self.shots: list[Shot] = [shots[index] for index in order]
        own_answer = task.kind == "generation"
        self._query_room = room - max(self._count((*text, answer) if own_answer else text) for text, answer in shots)

        self.head = self._settled(self.layout.opening([]), self.layout.opening(self.shots[:1]) + self.layout.lead)
        self._blocks: dict[int | None, Tokens] = {}

    def cut_queries(self, texts: Sequence[Fields], new_tokens: int = 0) -> list[Fields]:
        return self._cut(texts, self._query_room - min(new_tokens, self._query_room // 2), "texts")

    def room_after(self, text: Fields) -> int:
        """How many tokens can follow this query before its longest prompt fills the window."""
        return self._query_room - self._count(text)

    def text(self, example: int | None, text: Fields) -> str:
        """The prompt as the model reads it."""
        return self.tokenizer.unmark(self._prompt(example, text)) + self.answers.shared_start

    def shared(self, example: int | None) -> Row:
        """The cacheable start of every prompt with this example, or with none."""
        if example not in self._blocks:
            tokens = self._settled(self.layout.opening(self._shots(example)) + self.layout.lead)
            self._blocks[example] = tokens[len(self.head) :] if tokens[: len(self.head)] == self.head else ()
        return Row(self.head, self._blocks[example], ())

    def rows(self, pairs: Sequence[tuple[int | None, Fields]], last_tokens: int) -> list[Row]:
        """A row for each (example, query), with at least `last_tokens` outside its cached start.

        Pieces tokenise differently apart and together, so we tokenise the whole and use a cached start only
        if the whole begins with it.
        """
        rows = []
        wholes = self.answers.encode_prompts([self._prompt(example, text) for example, text in pairs])
        for (example, _), whole in zip(pairs, wholes, strict=True):
            if len(whole) < last_tokens:
                raise ValueError(f"last_tokens={last_tokens} is more than a prompt's {len(whole)} tokens.")
            for head, block in ((self.head, self.shared(example).block), (self.head, ()), ((), ())):
                start = len(head) + len(block)
                if whole[:start] == head + block and len(whole) - start >= last_tokens:
                    rows.append(Row(head, block, whole[start:]))
                    break
        return rows

    def targets(self) -> list[int]:
        """For each example, the index of its class or the first token of its answer."""
        if self.task.kind == "generation":
            return self.answers.first_tokens([answer for _, answer in self.shots])
        index_of = {wording: index for index, wording in enumerate(self.task.wordings)}
        return [index_of[answer] for _, answer in self.shots]

    def _shots(self, example: int | None) -> list[Shot]:
        return [] if example is None else [self.shots[example]]

    def _prompt(self, example: int | None, text: Fields) -> str:
        return self.layout.prompt(self._shots(example), text)

    def _settled(self, start: str, *whole: str) -> Tokens:
        """The first tokens of `start` that stay the same whichever word follows it, and that begin each `whole`."""
        return common_prefix(self.tokenizer.encode([*(start + word for word in ("A", "z", "the")), *whole]))

    def _layout(self, engine: Engine) -> DocumentLayout:
        task, instruction = self.task, self.task.instruction
        if task.wordings and task.options.list_labels is not False:
            listed = f"{instruction} Options: {', '.join(sorted(task.wordings))}.".lstrip(" ")
            if task.options.list_labels or self.tokenizer.count(listed) <= self.window // 2:
                instruction = listed
        if engine.chat:
            return ChatLayout(instruction, task.template, self.tokenizer)
        return DocumentLayout(instruction, task.template)

    def _cut_examples(self, limit: int) -> list[Shot]:
        task = self.task
        if task.kind == "classification":
            return list(zip(self._cut(task.texts, limit, "examples"), task.answers, strict=True))
        joined = [(*text, answer) for text, answer in zip(task.texts, task.answers, strict=True)]
        return [(fields[:-1], fields[-1]) for fields in self._cut(joined, limit, "examples")]

    def _count(self, fields: Fields) -> int:
        """Tokens that these fields (and a generated answer, if it follows them) add to a prompt."""
        text, answer = fields[: len(self._blank)], fields[len(self._blank) :]
        filled, blank = self.tokenizer.encode(
            [" ".join([self.layout.cue(text), *answer]), self.layout.cue(self._blank)]
        )
        return len(filled) - len(blank)

    def _cut(self, texts: Sequence[Fields], limit: int, what: str) -> list[Fields]:
        cut = [self._shortened(text, limit) for text in texts]
        if rows := [row for row, text in enumerate(texts) if cut[row] != text]:
            listed = ", ".join(map(str, rows[:10])) + (", ..." if len(rows) > 10 else "")
            warnings.warn(
                f"Cut {len(rows)} of {len(texts)} {what} to their first {limit} tokens, to fit the model's "
                f"{self.window} positions (index {listed}).",
                stacklevel=2,
            )
        return cut

    def _shortened(self, text: Fields, limit: int) -> Fields:
        """Caps all fields at the greatest number of characters that fits, so the longest loses most."""
        low, high = 0, limit * MAX_CHARACTERS_PER_TOKEN
        cap = high
        while low < high:
            if self._count(tuple(value[:cap] for value in text)) <= limit:
                low = cap
            else:
                high = cap - 1
            cap = (low + high + 1) // 2
        return tuple(value[:low] for value in text)
