"""No value of a repeated flag is lost."""

from pathlib import Path

import pytest

from batchicl.app.cli.main import build_parser

PARSERS = build_parser()._subparsers._group_actions[0].choices
LIST_FLAGS = [
    pytest.param(parser, action, id=f"{name} {action.option_strings[0]}")
    for name, parser in PARSERS.items()
    for action in parser._actions
    if action.option_strings and (action.nargs not in (None, 0, "?") or isinstance(action.default, list))
]


def parse(parser, tested, *arguments):
    """The other arguments that the command requires get a stand-in."""
    required = [action for action in parser._actions if action.required and action is not tested]
    positional = ["x" for action in required if not action.option_strings]
    flags = [f"{action.option_strings[0]}=x" for action in required if action.option_strings]
    return getattr(parser.parse_args([*positional, *flags, *arguments]), tested.dest)


def test_the_walk_finds_the_flags_of_every_sort():
    found = {each.id for each in LIST_FLAGS}
    assert {"predict --input", "summarise --checked", "evaluate --shots", "label --classes", "fit --report"} <= found


@pytest.mark.parametrize(("parser", "action"), LIST_FLAGS)
def test_a_repeated_flag_adds_to_its_list_and_replaces_its_default(parser, action):
    flag = action.option_strings[0]
    assert list(map(str, parse(parser, action, flag, "1", flag, "2"))) == ["1", "2"]
    assert list(map(str, parse(parser, action, flag, "3"))) == ["3"]


def names_one_file(action):
    named = "examples output model student encoder cache_dir subfolder base_model"
    is_path = action.type is Path or action.metavar in ("FILE", "FOLDER", "REPO") or action.dest in named.split()
    return is_path and action.option_strings and not isinstance(action.default, list)


@pytest.mark.parametrize("command", PARSERS)
def test_a_flag_for_one_file_refuses_a_second(command, capsys):
    parser = PARSERS[command]
    for action in filter(names_one_file, parser._actions):
        flag, first = action.option_strings[0], str(action.default or "a.csv")
        assert str(parse(parser, action, flag, "b.csv", flag, "b.csv")) == "b.csv"
        with pytest.raises(SystemExit, match="2"):
            parse(parser, action, flag, first, flag, "b.csv")
        assert f"{flag}: it takes one file or folder, but got {first} and b.csv" in capsys.readouterr().err
