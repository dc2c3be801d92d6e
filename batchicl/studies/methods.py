"""The names of the methods that can be evaluated, and the aggregator that each stands for."""

from collections.abc import Iterable, Mapping
from dataclasses import fields

from batchicl.aggregators import Aggregator
from batchicl.aggregators.choice import build_named, import_choice, resolve
from batchicl.aggregators.registry import names
from batchicl.studies.baselines import ParallelLogits, Prompt, ZeroShot
from batchicl.task.inputs import WrongTypeError
from batchicl.task.kinds import TaskKind

BASELINES: dict[str, type[Aggregator]] = {
    "zero_shot": ZeroShot,
    "prompt": Prompt,
    "prompt_calibrated": Prompt,  # `evaluate` removes the label bias from its answers afterwards
    "parallel_logits": ParallelLogits,
}

Choices = Mapping[str, str | Aggregator]
"""Choices map each title in a report to a method, which is a name or an aggregator."""


def with_titles(methods: str | Aggregator | Iterable[str | Aggregator] | Choices) -> Choices:
    """Return the methods by their titles. A name is its own title, and an aggregator gets one that no other has."""
    if isinstance(methods, Mapping):
        return dict(methods)
    listed = [methods] if isinstance(methods, str | Aggregator) else list(methods)
    given_names = [method for method in listed if isinstance(method, str)]
    choices: dict[str, str | Aggregator] = {}
    for method in listed:
        if isinstance(method, str):
            choices[method] = method
        elif isinstance(method, Aggregator):
            choices[_unused(_title_of(method), [*given_names, *choices])] = method
        else:
            raise WrongTypeError(f"A method is a name or an instance of an Aggregator, not {method!r:.60}.")
    return choices


def _title_of(aggregator: Aggregator) -> str:
    """Return the aggregator's name with any options that are not the defaults, as in "reader(gate=False)"."""
    cls = type(aggregator)
    name = vars(cls).get("name", cls.__name__)  # a subclass that is not registered inherits another's name
    values = {option: getattr(aggregator.config, option.name) for option in fields(aggregator.config) if option.repr}
    changed = [f"{option.name}={value!r}" for option, value in values.items() if value != option.default]
    return f"{name}({', '.join(changed)})" if changed else name


def _unused(title: str, taken: list[str]) -> str:
    """Return the title, with a number after it if it is taken."""
    numbered = title
    number = 1
    while numbered in taken:
        number += 1
        numbered = f"{title} {number}"
    return numbered


def aggregators_for(choices: Choices, kind: TaskKind, default: str | Aggregator) -> dict[str, Aggregator]:
    """Return by title the aggregators of the methods that suit a kind of task. "auto" stands for the `default`."""
    aggregators = {}
    for title, choice in choices.items():
        aggregator = _build(choice, kind, default)
        if kind.name not in aggregator.kinds:
            continue
        if choice == "prompt_calibrated" and not kind.has_classes:
            continue
        if title == "auto" and choice == "auto":
            title = _title_for_auto(aggregator, choices, default)
        aggregators[title] = aggregator
    return aggregators


def _build(choice: str | Aggregator, kind: TaskKind, default: str | Aggregator) -> Aggregator:
    if isinstance(choice, Aggregator):
        return choice
    if choice == "auto":
        return default if isinstance(default, Aggregator) else resolve(default, kind)
    if choice == "frozen":
        return resolve("auto", kind)
    if choice in BASELINES:
        return BASELINES[choice]()
    name = import_choice(choice)
    if name not in names():
        raise ValueError(f"Unknown method {choice!r}. Choose from {[*names(), 'frozen', *BASELINES]}.")
    return build_named(name)


def _title_for_auto(aggregator: Aggregator, choices: Choices, default: str | Aggregator) -> str:
    """Return the aggregator's own name if the library chose it, or if it is the user's class and that name is free."""
    name = getattr(aggregator, "name", "auto")
    is_users_own = not type(aggregator).__module__.startswith("batchicl.")
    is_another_ones = isinstance(choices.get(name), Aggregator)
    if not is_another_ones and (default == "auto" or (is_users_own and name not in choices)):
        return name
    return "auto"
