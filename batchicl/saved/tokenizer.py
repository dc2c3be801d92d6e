"""A tokenizer that is not the base model's own goes into the save, as one JSON file."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from batchicl.format.folder import TOKENIZER, SavedFolder
from batchicl.format.location import Location
from batchicl.format.schema import TokenizerFile
from batchicl.wrappers.text.tokenizer import TextTokenizer


def own_tokenizer(tokenizer: TextTokenizer, base: Location) -> TokenizerFile | None:
    """None if loading the base model gives the same."""
    if folder := replace(base, local_files_only=True).folder:
        with suppress(OSError, ValueError):  # it has none, or one that needs its own code
            theirs = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            if TextTokenizer(theirs).digest() == tokenizer.digest():
                return None
    if (backend := getattr(tokenizer.original, "backend_tokenizer", None)) is None:
        return None  # its rules are Python code, so loading can only compare a sample
    return TokenizerFile(rules=json.loads(backend.to_str()), special_tokens=tokenizer.original.special_tokens_map)


def saved_tokenizer(saved: SavedFolder) -> Any:
    record = saved.json(TOKENIZER, TokenizerFile)
    special = {name: token for name, token in record.special_tokens.items() if name.endswith("_token")}
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(record.rules)), **special)
