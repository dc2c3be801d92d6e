"""A task's prompts, as rows whose tokens are exactly those of the whole prompt."""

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

# The sizes below are rough choices, not tuned.
# This many positions stay free, since texts are measured apart from their prompt and RoBERTa-like models lose two.
SPARE_TOKENS = 8
# A token is taken to have at most this many characters, which bounds the work of cutting a huge text.
MAX_CHARACTERS_PER_TOKEN = 32
# A task is refused if its wording leaves fewer tokens than this for an example and a query.
MIN_TEXT_TOKENS = 8
# Behind many examples, these shares of the window stay free for the query, and for a generated answer.
QUERY_SHARE = 1 / 8
ANSWER_SHARE = 1 / 8
# A prompt that is too long even so is tried again with this share of its examples.
RETRY_SHARE = 3 / 4
# When a text is split, a field is halved only if it is longer than this share of the longest field.
LONG_FIELD_SHARE = 1 / 4
# The search for the longest example tokenises this many texts at a time.
TEXTS_PER_COUNT = 64

Shots = tuple[int, ...]
"""Shots are the indices of the examples before a query."""


class Prompter:
    """A prompter builds and tokenises a task's prompts, truncating texts to fit the context window.

    Attributes:
        shots: The examples as prompts show them, in the given `order`.
        overlong: The examples of which prompts show only the start, by their index in the task.
        head: The tokens with which every prompt starts.
    """

    def __init__(self, tokenizer: TextTokenizer, window: int, chat: bool, task: Task, order: Sequence[int]) -> None:
        self.tokenizer = tokenizer
        self.window = window
        self.task = task
        self._blank: Fields = ("",) * len(task.template.fields)
        if len(task.instruction) + len(task.spec.template or "") > self.window * MAX_CHARACTERS_PER_TOKEN:
            raise self._no_room()  # without waiting for the tokenizer
        self.layout = self._layout(chat)
        self.answers = AnswerTokens(self.tokenizer, self.layout, task.wordings)

        _ = self.grammar  # making it now refuses a tokenizer that cannot be held to a schema

        longest_label = max(map(len, self.answers.labels), default=0)
        room = self._room_for_texts(longest_label)
        shots = self._cut_examples(room // 2)
        self.overlong = [row for row, shot in enumerate(shots) if shot != (task.texts[row], task.answers[row])]
        self.shots: list[Shot] = [shots[index] for index in order]
        if task.kind.single_label:  # the room already allows for the longest label
            measured = [text for text, _ in shots]
        else:
            measured = [(*text, answer) for text, answer in shots]
        self._query_room = room - self._most_tokens(measured)

        self.head = self._settled(self.layout.opening([]), self.layout.opening(self.shots[:1]) + self.layout.lead)
        self._blocks: dict[Shots, Tokens] = {}
        self._bare_blocks: dict[int, Tokens] = {}
        self._answer_room = longest_label + SPARE_TOKENS if task.wordings else int(self.window * ANSWER_SHARE)

    def __getstate__(self) -> dict[str, Any]:
        # A grammar cannot be pickled, and is made again when it is needed.
        return {name: value for name, value in vars(self).items() if name != "grammar"}

    @cached_property
    def grammar(self) -> Grammar | None:
        """The grammar holds answers to the task's schema. It is None if the task has no schema."""
        return None if self.task.schema is None else Grammar.of(self.task.schema, self.tokenizer)

    @cached_property
    def frame(self) -> str:
        """The frame is a digest of the prompt and its labels, leaving out the examples and the query."""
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
        long_field = LONG_FIELD_SHARE * longest
        split_fields = [_halves(value) if len(value) > long_field else (value, value) for value in text]
        first_half, second_half = zip(*split_fields, strict=True)
        return self.pieces(first_half) + self.pieces(second_half)

    def field_tokens(self, shots: Shots, text: Fields, row: TokenRow) -> tuple[range, ...]:
        """Return each field's token range, for `TokenRow.fields`. An empty field gets the token that follows it."""
        prompt = self._prompt(shots, text)
        whole = row.prefix + row.tokens
        spans = []
        for start, stop in self.layout.spans(text):
            # The tokens that the prompt shares with its text up to an edge of the field lie before that edge.
            befores = self.tokenizer.encode([prompt[: len(prompt) + edge] for edge in (start, stop)])
            first, after = (len(whole) - len(common_prefix([whole, before])) for before in befores)
            first = min(max(first, 1), row.pooled)
            spans.append(range(min(after, first - 1), first))
        return tuple(spans)

    def room_after(self, text: Fields) -> int:
        """Return how many tokens can follow this query before its longest prompt fills the window."""
        return self._query_room - self._count(text)

    def text(self, shots: Shots, text: Fields) -> str:
        """Return the prompt as the model reads it."""
        return self.tokenizer.unmark(self._prompt(shots, text)) + self.answers.shared_start

    def shared(self, shots: Shots) -> TokenRow:
        """Return a row with the cacheable start of every prompt that has these examples."""
        if shots not in self._blocks:
            tokens = self._settled(self._opening(shots) + self.layout.lead)
            self._blocks[shots] = tokens[len(self.head) :] if tokens[: len(self.head)] == self.head else ()
        return TokenRow(self.head, self._blocks[shots], ())

    def bare(self, example: int) -> TokenRow:
        """Return a row with the head and one example, up to where the next cue would start."""
        if example not in self._bare_blocks:
            opening = self._opening((example,))
            tokens = self._settled(opening, opening + self.layout.lead + "A")
            self._bare_blocks[example] = tokens[len(common_prefix([self.head, tokens])) :]
        return TokenRow(self.head, self._bare_blocks[example], ())

    def fitting(self, shots: Shots) -> Shots:
        """Return as many of the first examples as leave room for the query and its answer, but at least one."""
        room = self.window - int(self.window * QUERY_SHARE) - self._answer_room - len(self.head)
        totals = accumulate(len(self.bare(example).block) for example in shots)
        count = sum(total <= room for total in totals)
        return shots[: max(1, count)]

    def rows(self, pairs: Sequence[tuple[Shots, Fields]], last_tokens: int) -> list[TokenRow]:
        """Return a row for each query behind its examples, with at least `last_tokens` outside its cached start."""
        rows = []
        wholes = self.answers.encode_prompts([self._prompt(shots, text) for shots, text in pairs])
        for (shots, text), whole in zip(pairs, wholes, strict=True):
            if len(whole) < last_tokens:
                raise ValueError(f"last_tokens={last_tokens} is more than a prompt's {len(whole)} tokens.")
            if len(shots) > 1 and len(whole) + self._answer_room > self.window:  # texts are cut to fit one example
                fewer_shots = shots[: int(len(shots) * RETRY_SHARE)]
                rows += self.rows([(fewer_shots, text)], last_tokens)
            else:
                rows.append(self._split(whole, self.shared(shots), last_tokens))
        return rows

    def _split(self, whole: Tokens, shared: TokenRow, last_tokens: int) -> TokenRow:
        """Split a prompt's tokens after the longest cached start that leaves `last_tokens` of them.

        Strings tokenise differently apart and together, so a cached start is used only if the whole begins with it.
        """
        pooled = max(1, len(whole) - len(common_prefix([whole, shared.prefix])))
        for block in (shared.block, ()):
            start = self.head + block
            if whole[: len(start)] == start and len(whole) - len(start) >= last_tokens:
                return TokenRow(self.head, block, whole[len(start) :], pooled=pooled)
        return TokenRow((), (), whole, pooled=pooled)

    def own_rows(self, queries: Sequence[Query]) -> list[TokenRow]:
        """Return a row for each query after its `shots`, of which the first are dropped if the answer lacks room.

        No two queries are likely to have the same examples, so only the head is cached.
        """
        rows = []
        wholes = self.answers.encode_prompts([self._prompt(query.shots or (), query.fields) for query in queries])
        for query, whole in zip(queries, wholes, strict=True):
            shots = query.shots or ()
            if len(shots) > 1 and len(whole) + query.room + SPARE_TOKENS > self.window:
                rows += self.own_rows([replace(query, shots=shots[1:])])
            else:
                head = self.head if whole[:-1][: len(self.head)] == self.head else ()
                rows.append(TokenRow(head, (), whole[len(head) :]))
        return rows

    def targets(self, order: Sequence[int]) -> list[int]:
        """Return each example's entry in `Examples.targets`: its answer's first token, or its label set's number."""
        if not self.task.kind.has_classes:
            return self.answers.first_tokens([answer for _, answer in self.shots])
        numbers = {members: number for number, members in enumerate(sorted(set(self.task.members)))}
        return [numbers[self.task.members[index]] for index in order]

    def _room_for_texts(self, longest_label: int) -> int:
        """Return the tokens that a 1-shot prompt leaves for its two texts. Raise if they are too few."""
        wording = self.tokenizer.count(self.layout.prompt([(self._blank, "")], self._blank))
        room = self.window - wording - 2 * longest_label - SPARE_TOKENS
        if room < MIN_TEXT_TOKENS:
            raise self._no_room()
        return room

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
        """Return the first tokens of `start` that stay the same whichever word follows, and begin each `whole`."""
        continued = [start + word for word in ("A", "z", "the")]
        return common_prefix(self.tokenizer.encode([*continued, *whole]))

    def _layout(self, chat: bool) -> DocumentLayout:
        """Return the layout. By default its instruction lists the labels, unless they take half the window."""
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
        """Return the task's examples, each cut to `limit` tokens. An answer counts too, unless it is one label."""
        pairs = zip(self.task.texts, self.task.answers, strict=True)
        if self.task.kind.single_label:
            return [(self._shortened(text, limit), answer) for text, answer in pairs]
        joined = (self._shortened((*text, answer), limit) for text, answer in pairs)
        return [(fields[:-1], fields[-1]) for fields in joined]

    def _count(self, fields: Fields) -> int:
        return self._counts([fields])[0]

    def _counts(self, texts: Sequence[Fields]) -> list[int]:
        """Return the tokens that each text's fields, and an answer if one follows them, add to a prompt."""
        width = len(self._blank)
        filled = [" ".join([self.layout.cue(fields[:width]), *fields[width:]]) for fields in texts]
        blank, *sizes = map(len, self.tokenizer.encode([self.layout.cue(self._blank), *filled]))
        return [size - blank for size in sizes]

    def _most_tokens(self, texts: Sequence[Fields]) -> int:
        """Return the largest token count of any text. Texts with too few bytes to exceed it are not tokenised."""
        most = 0
        longest_first = sorted(texts, key=_most_possible, reverse=True)
        for start in range(0, len(texts), TEXTS_PER_COUNT):
            if _most_possible(longest_first[start]) > most:
                most = max(most, *self._counts(longest_first[start : start + TEXTS_PER_COUNT]))
        return most

    def _shortened(self, text: Fields, limit: int) -> Fields:
        """Cap all fields at the greatest number of characters that fits `limit` tokens, so the longest loses most."""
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
    """Return an upper bound on a text's tokens: one for each byte, and one for each edge of a field."""
    return sum(len(value.encode()) + 2 for value in text)


def _halves(text: str) -> tuple[str, str]:
    """Split a text in two: at the last space in its second quarter if there is one, or else in the middle."""
    middle = len(text) // 2
    space = text.rfind(" ", len(text) // 4 + 1, middle + 1)
    if space > 0:
        return text[:space], text[space + 1 :]
    return text[:middle], text[middle:]
