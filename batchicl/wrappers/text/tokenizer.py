"""Tokenisation that never reads a user's text as control tokens."""

import copy
import datetime
import re
import uuid
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from batchicl.utils.hashing import digest_of

Tokens = tuple[int, ...]

# Some templates write today's date, so that answers would change overnight. transformers lets only a macro replace
# its clock. The date is the one that Llama 3's templates fall back on.
_DATE = datetime.datetime(2024, 7, 26, 12)
_FILTERS = "".join(f" | replace('%{code}', '{_DATE.strftime(f'%{code}')}')" for code in "aAbBdHIjmMpSyY")
_FIXED_CLOCK = "{% macro strftime_now(format) %}{{ format | replace('%-', '%')" + _FILTERS + " }}{% endmacro %}"

# The sample has capitals, accents, digits, runs of white space and other scripts, on which tokenizers differ.
# Saves hold its tokens, so it must not change.
_SAMPLE = "The QUICK naïve fox_jumps,  12345 times!\n\n\tÜber 東京 🙂"


def sample_tokens(tokenizer: Any) -> list[int]:
    """Tokenise a fixed sample, which tells tokenizers apart and is the same under any version of the libraries."""
    return list(tokenizer(_SAMPLE, split_special_tokens=False)["input_ids"])


class TextTokenizer:
    """This class holds a private copy of a tokenizer, since a call changes its truncation, padding and splitting.

    The copy's settings never change after the first call, so threads can share it.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.original = copy.deepcopy(tokenizer)
        # Control tokens that a chat template wrote are held as marks, which no user's text can spell.
        self._nonce = uuid.uuid4().hex
        self._mark = re.compile(rf"{self._nonce}(\d+);")
        added = {index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._control = added | dict(zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=False))
        self._control_ids = {text: index for index, text in self._control.items()}
        spellings = sorted(filter(None, self._control_ids), key=len, reverse=True)
        never_matches = "(?!)"
        self._control_pattern = re.compile("|".join(map(re.escape, spellings)) or never_matches)
        self.bos = self._leading_special_tokens()
        self.eos_id: int | None = tokenizer.eos_token_id
        self.has_chat_template = bool(getattr(tokenizer, "chat_template", None))

    def __getstate__(self) -> dict[str, Any]:
        # llguidance's tokenizer cannot be pickled, and is made again when it is needed.
        return {name: value for name, value in vars(self).items() if name != "for_grammars"}

    def record(self) -> dict[str, Any]:
        """Return the facts about the tokenizer that a saved model keeps."""
        return {"sample": sample_tokens(self.original), "chat_template": getattr(self.original, "chat_template", None)}

    def digest(self) -> str:
        """Return a digest of the tokenizer's rules, or of its vocabulary if the rules are Python code."""
        backend = getattr(self.original, "backend_tokenizer", None)
        rules = backend.to_str() if backend else sorted(self.original.get_vocab().items())
        return digest_of(rules, sample_tokens(self.original), self.eos_id)

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        """Tokenise whole prompts, each with the tokenizer's BOS once and no EOS."""
        encoded = self._encode([self.unmark(text) for text in texts])
        for row, text in enumerate(texts):
            if self._control_pattern.search(text):
                encoded[row] = self._encode_literally(text)
        return [tokens if tokens[: len(self.bos)] == self.bos else self.bos + tokens for tokens in encoded]

    def with_starts(self, texts: Sequence[str]) -> list[tuple[Tokens, list[int]]]:
        """Return each text's tokens, with no BOS, and the index of the character at which each token starts.

        A text that has no tokens gets those of a full stop, so that the LM has something to read.
        """
        if not self._literal.is_fast:
            raise ValueError("Spans need a fast tokenizer, since no other tells where its tokens are.")
        options = {"add_special_tokens": False, "split_special_tokens": True, "return_offsets_mapping": True}
        encoded = self._literal(list(texts), verbose=False, **options)
        results = []
        for tokens, offsets in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True):
            starts = [start for start, _ in offsets]
            results.append((tuple(tokens) or self.encode(["."])[0], starts or [0]))
        return results

    def count(self, text: str) -> int:
        """Return the number of a text's tokens, with the BOS."""
        return len(self.encode([text])[0])

    def decode(self, tokens: Iterable[int]) -> str:
        """Return the text of these tokens, leaving out control tokens."""
        return self.original.decode(list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def is_control(self, token: int) -> bool:
        return token in self._control

    def render_chat(self, turns: Sequence[tuple[str, str]]) -> str:
        """Render the chat template around (role, content) turns, with its control tokens replaced by marks."""
        text = self.original.apply_chat_template(
            [{"role": role, "content": content} for role, content in turns],
            chat_template=_FIXED_CLOCK + self.original.get_chat_template(),
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=False,
            thinking=False,
        )
        return self._control_pattern.sub(lambda match: f"{self._nonce}{self._control_ids[match[0]]};", text)

    def unmark(self, text: str) -> str:
        """Replace each mark in a text by the control token that it stands for."""
        return self._mark.sub(lambda match: self._control[int(match[1])], text)

    @cached_property
    def for_grammars(self) -> Any:
        """This is the tokenizer in the form that llguidance takes."""
        from llguidance.hf import from_tokenizer

        try:
            return from_tokenizer(self.original)
        except ValueError as error:
            raise ValueError(f"This tokenizer cannot be held to a schema: {error}") from error

    @cached_property
    def _literal(self) -> Any:
        """This second copy of the tokenizer splits control tokens as it does any other text."""
        tokenizer = copy.deepcopy(self.original)
        tokenizer("", split_special_tokens=True)
        return tokenizer

    def _encode(self, texts: list[str], literally: bool = False) -> list[Tokens]:
        if not texts:
            return []
        tokenizer = self._literal if literally else self.original
        encoded = tokenizer(texts, add_special_tokens=False, split_special_tokens=literally, verbose=False)
        return [tuple(tokens) for tokens in encoded["input_ids"]]

    def _encode_literally(self, text: str) -> Tokens:
        """Tokenise text that spells a control token, so that only the marked ones become control tokens."""
        parts = self._mark.split(text)  # text, id, text, id, ..., text
        tokens: list[int] = []
        for run, control_id in zip(self._encode(parts[::2], literally=True), [*parts[1::2], None], strict=True):
            for token in run:
                # Unigram vocabularies hold control tokens as ordinary pieces, and match them even so.
                if token in self._control and token != self.original.unk_token_id:
                    tokens += self.original.convert_tokens_to_ids(list(self._control[token]))
                else:
                    tokens.append(token)
            if control_id is not None:
                tokens.append(int(control_id))
        return tuple(tokens)

    def _leading_special_tokens(self) -> Tokens:
        """Return the tokens that the tokenizer puts before a text, such as a BOS."""
        bare = self._encode(["a"])[0]
        full = tuple(self.original("a", split_special_tokens=False)["input_ids"])
        for start in range(len(full)):
            if full[start : start + len(bare)] == bare:
                return full[:start]
        return ()


def common_prefix(sequences: Iterable[Tokens]) -> Tokens:
    """Return the longest run of tokens with which all the sequences start."""
    first, *others = sequences
    for other in others:
        shared = next((i for i, (a, b) in enumerate(zip(first, other, strict=False)) if a != b), len(other))
        first = first[:shared]
    return first
