"""The sentences and figures that the printed summary and its page have in common."""

import math
import re
from collections.abc import Sequence

from batchicl.app.summaries.report.series import Figure, Group, Series, class_series, list_groups
from batchicl.app.summaries.summary import NO_ANSWER, Summary
from batchicl.task.inputs import format_list

NO_CHECKS = "no checks"
SHARED_OUT = "The checks share these rows out among the classes, so they have no share of their own."
# A longer list makes a sentence unreadable. The tables mark every such group.
MOST_NAMED_GROUPS = 12
_LINE_BREAKS = re.compile(r"[\t\n\r\u2028\u2029]+")
# Control codes, the signs that reverse the direction of the text after them, and halves of an emoji.
_NOT_TEXT = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: object) -> str:
    """Put users' text on one line, and spell out what a terminal would obey or UTF-8 cannot hold."""
    one_line = _LINE_BREAKS.sub(" ", str(text))
    return _NOT_TEXT.sub(lambda sign: sign[0].encode("unicode_escape").decode(), one_line)


def counted(number: int, noun: str) -> str:
    """Return a number with its noun, in the singular or the plural."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def percent(share: float) -> str:
    """Round to a whole percentage, unless that would pass for none or all."""
    if math.isnan(share):
        return ""
    if 0 < share < 0.005:
        return "<1%"
    return ">99%" if 0.995 <= share < 1 - 1e-9 else f"{share:.0%}"


def name_group(group: Group) -> str:
    """Name a group for a sentence, with a mark if it has no checks of its own."""
    return f"{visible(group.key)} ({NO_CHECKS})" if group.is_unchecked else visible(group.key)


def figure_titles(has_intervals: bool) -> list[str]:
    """Return the titles of the columns of exact figures."""
    return ["share", "90% interval", "model's count"] if has_intervals else ["share", "count"]


def figure_cells(figure: Figure, has_intervals: bool) -> list[str]:
    """Give the exact figures that go under `figure_titles`. What is unknown is blank."""
    share = "" if math.isnan(figure.share) else f"{figure.share:.1%}"
    interval = f"{figure.low:.1%} to {figure.high:.1%}" if figure.has_interval else ""
    return [share, interval, f"{figure.count:,}"] if has_intervals else [share, f"{figure.count:,}"]


def describe_basis(summary: Summary) -> list[str]:
    """Say what the figures are, with the warnings that must be read before them."""
    rows = f"{counted(summary.rows, 'row')} of {visible(summary.source)}"
    if summary.shares.empty:
        return [f"The {rows} fall into {counted(len(summary.unfamiliar), 'topic')}."]
    stubs = [
        f"{visible(group.key)} has {counted(group.rows or 0, 'row')}" for group in list_groups(summary) if group.is_stub
    ]
    of_stubs = []
    if stubs:
        listed = format_list(stubs, MOST_NAMED_GROUPS)
        of_stubs.append(f"Some groups are too small for their shares to say much: {listed}.")
    if not summary.checks:
        remedy = "" if summary.next_step else " Pass checked=, or see batchicl label --check."
        warning = "They may be far off: an interval needs some checked rows."
        return [f"These are counts of the model's answers for {rows}. {warning}{remedy}", *of_stubs]
    lines = [f"Shares of {rows}, with 90% intervals, from {counted(summary.checks, 'check')}."]
    if unchecked := [group for group in list_groups(summary) if group.is_unchecked]:
        has, its = ("has", "its") if len(unchecked) == 1 else ("have", "their")
        lines.append(
            f"{_list_names(unchecked)} {has} no checks of {its} own: {its} shares are the model's counts, corrected "
            "by the other groups' checks."
        )
    return lines + of_stubs


def describe_quality(summary: Summary) -> list[str]:
    """Say how good the model is, what became of the rows that it did not answer, and what more checks would do."""
    lines = []
    if summary.accuracy:
        share, low, high = map(percent, summary.accuracy)
        is_partial = any(group.is_unchecked for group in list_groups(summary))
        scope = " This holds only for the groups that have checks." if is_partial else ""
        rows = "the rows that it answered" if NO_ANSWER in class_series(summary) else "the rows"
        lines.append(f"The model is right on {share} of {rows} ({low} to {high}).{scope}")
    if unanswered := class_series(summary).get(NO_ANSWER):
        count = sum(figure.count for figure in unanswered.figures)
        fate = "They are in no class's count." if unanswered.has_shares else SHARED_OUT
        lines.append(f"The model gave no answer for {counted(count, 'row')}. {fate}")
    if summary.checks and summary.more_checks:
        lines.append(f"About {counted(summary.more_checks, 'more check')} would halve the widest interval.")
    return lines + [visible(note) for note in summary.notes]


def describe_size(topic: Series, all_rows: int) -> str:
    """Give a topic's size, and the group where it is largest, since a share of all the rows hides a recent topic."""
    size = sum(figure.count for figure in topic.figures)
    overall = f"{counted(size, 'row')}, {percent(size / all_rows)} of all"
    if len(topic.figures) == 1 or not topic.has_shares:
        return f"{overall}."
    peak = max(topic.figures, key=lambda figure: figure.share)
    return f"{overall}. It is largest in {visible(peak.group.key)}, at {percent(peak.share)}."


def _list_names(groups: Sequence[Group]) -> str:
    names = [visible(group.key) for group in groups[:MOST_NAMED_GROUPS]]
    if others := len(groups) - len(names):
        names.append(counted(others, "other group"))
    *earlier, last = names
    return f"{', '.join(earlier)} and {last}" if earlier else last
