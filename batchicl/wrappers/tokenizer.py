"""Tokenisation in which users' text stays text."""

import copy
import re
import uuid
from collections.abc import Iterable, Sequence
from typing import Any

Tokens = tuple[int, ...]

# Control tokens that a chat template wrote are held as marks, which no user's text can spell.
_NONCE = uuid.uuid4().hex
_MARK = re.compile(rf"{_NONCE}(\d+);")


class TextTokenizer:
    """A private copy of a tokenizer: calling one changes its truncation, padding and splitting settings."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = copy.deepcopy(tokenizer)
        added = {index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._control = added | dict(zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=False))
        self._control_ids = {text: index for index, text in self._control.items()}
        spellings = sorted(filter(None, self._control_ids), key=len, reverse=True)
        self._control_pattern = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        self.bos = self._leading_special_tokens()
        self.eos_id: int | None = tokenizer.eos_token_id
        self.has_chat_template = bool(getattr(tokenizer, "chat_template", None))

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        """Whole prompts, each with the tokenizer's BOS once and no EOS."""
        encoded = self._encode([self.unmark(text) for text in texts])
        for row, text in enumerate(texts):
            if self._control_pattern.search(text):
                encoded[row] = self._encode_literally(text)
        return [tokens if tokens[: len(self.bos)] == self.bos else self.bos + tokens for tokens in encoded]

    def count(self, text: str) -> int:
        return len(self.encode([text])[0])

    def decode(self, tokens: Iterable[int]) -> str:
        return self._tokenizer.decode(list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def is_control(self, token: int) -> bool:
        return token in self._control

    def render_chat(self, turns: Sequence[tuple[str, str]]) -> str:
        """The chat template around (role, content) turns, with its control tokens marked."""
        text = self._tokenizer.apply_chat_template(
            [{"role": role, "content": content} for role, content in turns],
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=False,
            thinking=False,
        )
        return self._control_pattern.sub(lambda match: f"{_NONCE}{self._control_ids[match[0]]};", text)

    def unmark(self, text: str) -> str:
        return _MARK.sub(lambda match: self._control[int(match[1])], text)

    def _encode(self, texts: list[str], literally: bool = False) -> list[Tokens]:
        if not texts:
            return []
        encoded = self._tokenizer(texts, add_special_tokens=False, split_special_tokens=literally, verbose=False)
        return [tuple(tokens) for tokens in encoded["input_ids"]]

    def _encode_literally(self, text: str) -> Tokens:
        """For text that spells a control token. Only the marked ones become control tokens."""
        pieces = _MARK.split(text)  # text, id, text, id, ..., text
        tokens: list[int] = []
        for run, control_id in zip(self._encode(pieces[::2], literally=True), [*pieces[1::2], None], strict=True):
            for token in run:
                # Unigram vocabularies hold control tokens as ordinary pieces, and match them even so.
                if token in self._control and token != self._tokenizer.unk_token_id:
                    tokens += self._tokenizer.convert_tokens_to_ids(list(self._control[token]))
                else:
                    tokens.append(token)
            if control_id is not None:
                tokens.append(int(control_id))
        return tuple(tokens)

    def _leading_special_tokens(self) -> Tokens:
        bare = self._encode(["a"])[0]
        full = tuple(self._tokenizer("a")["input_ids"])
        return next((full[:start] for start in range(len(full)) if full[start : start + len(bare)] == bare), ())


def common_prefix(sequences: Iterable[Tokens]) -> Tokens:
    first, *others = sequences
    for other in others:
        shared = next((i for i, (a, b) in enumerate(zip(first, other, strict=False)) if a != b), len(other))
        first = first[:shared]
    return first
