"""No value of a repeated flag is lost."""

import pytest

from batchicl.cli import build_parser, main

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


@pytest.mark.parametrize("flag", ["--examples", "--unlabelled", "--off-topic", "--calibration", "--descriptions"])
def test_a_flag_for_one_file_refuses_a_second(flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["fit", flag, "a.csv", flag, "b.csv"])
    assert f"{flag}: it takes one file, but got a.csv and b.csv" in capsys.readouterr().err
