import inspect
from argparse import ArgumentParser

from batchicl import AutoBatchICL
from batchicl.app.cli.flags import add_model_flags, model_options
from batchicl.options import LoadOptions

DEFAULTS = LoadOptions.defaults()


def keywords(function):
    return {p.name: p.default for p in inspect.signature(function).parameters.values() if p.kind == p.KEYWORD_ONLY}


def test_the_python_signatures_are_the_loading_options():
    assert keywords(AutoBatchICL.from_pretrained) == DEFAULTS
    assert keywords(AutoBatchICL).items() < DEFAULTS.items()


def test_the_flags_are_the_loading_options():
    parser = ArgumentParser()
    add_model_flags(parser)
    assert model_options(parser.parse_args([])) == DEFAULTS
    typed = "--no-chat --batch-tokens 9 --local-files-only --no-saved-wording --subfolder a"
    flags = parser.parse_args(typed.split())
    changed = {"chat": False, "batch_tokens": 9, "local_files_only": True, "saved_wording": False, "subfolder": "a"}
    assert model_options(flags) == DEFAULTS | changed
