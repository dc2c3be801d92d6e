"""Turns a task into rows whose tokens are exactly those of the whole prompt."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import Any

from batchicl.protocol import Query
from batchicl.task.task import Task
from batchicl.task.template import Fields
from batchicl.utils.hashing import digest_of
from batchicl.wrappers.text.grammar import Grammar
from batchicl.wrappers.text.labels import AnswerTokens
from batchicl.wrappers.text.layout import ChatLayout, DocumentLayout, Shot
from batchicl.wrappers.text.rows import TokenRow
from batchicl.wrappers.text.tokenizer import TextTokenizer, Tokens, common_prefix

# Texts are measured apart from their prompt, and RoBERTa-like models lose two positions.
SPARE_TOKENS = 8
# No more of a text than this can matter, which bounds the work of cutting a huge one.
MAX_CHARACTERS_PER_TOKEN = 32

Shots = tuple[int, ...]
"""The examples before a query, by index."""


class Prompter:
    """Builds and tokenises a task's prompts, truncating texts to fit the context window."""

    def __init__(self, tokenizer: TextTokenizer, window: int, chat: bool, task: Task, order: Sequence[int]) -> None:
        self.tokenizer = tokenizer
        self.window = window
        self.task = task
        self._blank: Fields = ("",) * len(task.template.fields)
        if len(task.instruction) + len(task.spec.template or "") > self.window * MAX_CHARACTERS_PER_TOKEN:
            raise self._no_room()  # without waiting for the tokenizer
        self.layout = self._layout(chat)
        self.answers = AnswerTokens(self.tokenizer, self.layout, task.wordings)

        _ = self.grammar  # which refuses a tokenizer that it cannot serve

        longest_label = max(map(len, self.answers.labels), default=0)
        frame = self.tokenizer.count(self.layout.prompt([(self._blank, "")], self._blank))
        room = self.window - frame - 2 * longest_label - SPARE_TOKENS
        if room < 8:
            raise self._no_room()
        shots = self._cut_examples(room // 2)
        self.overlong = [row for row, shot in enumerate(shots) if shot != (task.texts[row], task.answers[row])]
        """The examples, in the caller's numbering, of which prompts show only the start."""
        self.shots: list[Shot] = [shots[index] for index in order]
        own_answer = not task.kind.single_label
        self._query_room = room - self._most_tokens([(*text, answer) if own_answer else text for text, answer in shots])

        self.head = self._settled(self.layout.opening([]), self.layout.opening(self.shots[:1]) + self.layout.lead)
        self._blocks: dict[Shots, Tokens] = {}
        self._bare_blocks: dict[int, Tokens] = {}
        self._answer_room = longest_label + SPARE_TOKENS if task.wordings else self.window // 8

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "grammar"}  # which cannot be pickled

    @cached_property
    def grammar(self) -> Grammar | None:
        return None if self.task.schema is None else Grammar.of(self.task.schema, self.tokenizer)

    @cached_property
    def frame(self) -> str:
        """A digest of the prompt and its labels, leaving out the examples and the query."""
        names = tuple(f"<{at}>" for at in range(len(self._blank)))
        return digest_of(
            self.tokenizer.unmark(self.layout.prompt([(names, "")], names)),
            self.answers.unterminated,
            self.answers.shared_start,
        )

    def cut(self, text: Fields, new_tokens: int = 0) -> Fields:
        """Truncate a query to fit the window, leaving room for `new_tokens`."""
        return self._shortened(text, self._query_room - min(new_tokens, self._query_room // 2))

    def pieces(self, text: Fields) -> list[Fields]:
        """Split a text by halving its long fields until the parts fit. Short fields are repeated in every part."""
        room = self._query_room
        longest = max(map(len, text))
        if sum(len(value.encode()) + 1 for value in text) <= room or longest < 2:  # no token is less than a byte
            return [text]
        if longest <= room * MAX_CHARACTERS_PER_TOKEN and self._count(text) <= room:
            return [text]
        halves = zip(*(_halves(value) if 4 * len(value) > longest else (value, value) for value in text), strict=True)
        return [part for half in halves for part in self.pieces(half)]

    def field_tokens(self, shots: Shots, text: Fields, row: TokenRow) -> tuple[range, ...]:
        """Each field's token range, for `TokenRow.fields`. An empty field gets the token that follows it."""
        prompt = self._prompt(shots, text)
        whole = row.prefix + row.tokens
        spans = []
        for start, stop in self.layout.spans(text):
            befores = self.tokenizer.encode([prompt[: len(prompt) + edge] for edge in (start, stop)])
            first, after = (len(whole) - len(common_prefix([whole, before])) for before in befores)
            first = min(max(first, 1), row.pooled)
            spans.append(range(min(after, first - 1), first))
        return tuple(spans)

    def room_after(self, text: Fields) -> int:
        """How many tokens can follow this query before its longest prompt fills the window."""
        return self._query_room - self._count(text)

    def text(self, shots: Shots, text: Fields) -> str:
        """The prompt as the model reads it."""
        return self.tokenizer.unmark(self._prompt(shots, text)) + self.answers.shared_start

    def shared(self, shots: Shots) -> TokenRow:
        """The cacheable start of every prompt with these examples."""
        if shots not in self._blocks:
            tokens = self._settled(self._opening(shots) + self.layout.lead)
            self._blocks[shots] = tokens[len(self.head) :] if tokens[: len(self.head)] == self.head else ()
        return TokenRow(self.head, self._blocks[shots], ())

    def bare(self, example: int) -> TokenRow:
        """A row with the head and one example, up to where the next cue would start."""
        if example not in self._bare_blocks:
            opening = self._opening((example,))
            tokens = self._settled(opening, opening + self.layout.lead + "A")
            self._bare_blocks[example] = tokens[len(common_prefix([self.head, tokens])) :]
        return TokenRow(self.head, self._bare_blocks[example], ())

    def fitting(self, shots: Shots) -> Shots:
        """As many of the first examples as leave an eighth of the window to the query."""
        room = self.window - self.window // 8 - self._answer_room - len(self.head)
        totals = accumulate(len(self.bare(example).block) for example in shots)
        return shots[: max(1, sum(total <= room for total in totals))]

    def rows(self, pairs: Sequence[tuple[Shots, Fields]], last_tokens: int) -> list[TokenRow]:
        """A row for each query behind its examples, with at least `last_tokens` outside its cached start.

        Strings tokenise differently apart and together, so we tokenise the whole and use a cached start only
        if the whole begins with it.
        """
        rows = []
        wholes = self.answers.encode_prompts([self._prompt(shots, text) for shots, text in pairs])
        for (shots, text), whole in zip(pairs, wholes, strict=True):
            if len(whole) < last_tokens:
                raise ValueError(f"last_tokens={last_tokens} is more than a prompt's {len(whole)} tokens.")
            if len(shots) > 1 and len(whole) + self._answer_room > self.window:  # texts are cut to fit one example
                rows += self.rows([(shots[: len(shots) * 3 // 4], text)], last_tokens)
                continue
            shared = self.shared(shots)
            pooled = max(1, len(whole) - len(common_prefix([whole, shared.prefix])))
            for head, block in ((self.head, shared.block), (self.head, ()), ((), ())):
                start = len(head) + len(block)
                if whole[:start] == head + block and len(whole) - start >= last_tokens:
                    rows.append(TokenRow(head, block, whole[start:], pooled=pooled))
                    break
        return rows

    def own_rows(self, queries: Sequence[Query]) -> list[TokenRow]:
        """A row for each query after its `shots`, of which the first are dropped if the answer would lack room.

        No two queries are likely to have the same examples, so only the head is cached.
        """
        rows = []
        wholes = self.answers.encode_prompts([self._prompt(query.shots or (), query.fields) for query in queries])
        for query, whole in zip(queries, wholes, strict=True):
            if len(shots := query.shots or ()) > 1 and len(whole) + query.room + SPARE_TOKENS > self.window:
                rows += self.own_rows([replace(query, shots=shots[1:])])
            else:
                head = self.head if whole[:-1][: len(self.head)] == self.head else ()
                rows.append(TokenRow(head, (), whole[len(head) :]))
        return rows

    def targets(self, order: Sequence[int]) -> list[int]:
        """Each example's entry in `Examples.targets`: its answer's first token, or the number of its label set."""
        if not self.task.kind.has_classes:
            return self.answers.first_tokens([answer for _, answer in self.shots])
        numbers = {members: number for number, members in enumerate(sorted(set(self.task.members)))}
        return [numbers[self.task.members[index]] for index in order]

    def _no_room(self) -> ValueError:
        return ValueError(
            f"The instruction, template and labels leave no room for text in the model's {self.window} "
            "positions. Shorten them, or pass list_labels=False."
        )

    def _opening(self, shots: Shots) -> str:
        return self.layout.opening([self.shots[example] for example in shots])

    def _prompt(self, shots: Shots, text: Fields) -> str:
        return self.layout.prompt([self.shots[example] for example in shots], text)

    def _settled(self, start: str, *whole: str) -> Tokens:
        """The first tokens of `start` that stay the same whichever word follows it, and that begin each `whole`."""
        return common_prefix(self.tokenizer.encode([*(start + word for word in ("A", "z", "the")), *whole]))

    def _layout(self, chat: bool) -> DocumentLayout:
        task = self.task
        instruction = self.task.instruction
        if task.wordings and task.spec.list_labels is not False:
            with_labels = f"{instruction} Options: {', '.join(sorted(task.wordings))}.".lstrip(" ")
            if task.spec.list_labels or self.tokenizer.count(with_labels) <= self.window // 2:
                instruction = with_labels
        if chat:
            return ChatLayout(instruction, task.template, self.tokenizer)
        return DocumentLayout(instruction, task.template)

    def _cut_examples(self, limit: int) -> list[Shot]:
        pairs = zip(self.task.texts, self.task.answers, strict=True)
        if self.task.kind.single_label:
            return [(self._shortened(text, limit), answer) for text, answer in pairs]
        joined = (self._shortened((*text, answer), limit) for text, answer in pairs)
        return [(fields[:-1], fields[-1]) for fields in joined]

    def _count(self, fields: Fields) -> int:
        return self._counts([fields])[0]

    def _counts(self, texts: Sequence[Fields]) -> list[int]:
        """Tokens that each one's fields (and a generated answer, if it follows them) add to a prompt."""
        width = len(self._blank)
        filled = [" ".join([self.layout.cue(fields[:width]), *fields[width:]]) for fields in texts]
        blank, *sizes = map(len, self.tokenizer.encode([self.layout.cue(self._blank), *filled]))
        return [size - blank for size in sizes]

    def _most_tokens(self, texts: Sequence[Fields]) -> int:
        """The largest token count of any text. Those with too few bytes to exceed it are not tokenised."""
        most = 0
        longest_first = sorted(texts, key=_most_possible, reverse=True)
        for start in range(0, len(texts), 64):
            if _most_possible(longest_first[start]) > most:
                most = max(most, *self._counts(longest_first[start : start + 64]))
        return most

    def _shortened(self, text: Fields, limit: int) -> Fields:
        """Caps all fields at the greatest number of characters that fits, so the longest loses most."""
        if _most_possible(text) <= limit:
            return text
        low = 0
        high = limit * MAX_CHARACTERS_PER_TOKEN
        cap = high
        while low < high:
            if self._count(tuple(value[:cap] for value in text)) <= limit:
                low = cap
            else:
                high = cap - 1
            cap = (low + high + 1) // 2
        return tuple(value[:low] for value in text)


def _most_possible(text: Fields) -> int:
    return sum(len(value.encode()) + 2 for value in text)  # no token is less than a byte


def _halves(text: str) -> tuple[str, str]:
    """Between words, if there is a space near the middle."""
    middle = text.rfind(" ", len(text) // 4 + 1, len(text) // 2 + 1)
    return (text[:middle], text[middle + 1 :]) if middle > 0 else (text[: len(text) // 2], text[len(text) // 2 :])
