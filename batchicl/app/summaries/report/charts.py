"""The bars and lines of a summary's page. Their text is HTML, so it keeps its size and wraps on a phone."""

import math
from collections.abc import Sequence

from batchicl.app.common.pages import tag
from batchicl.app.summaries.report.series import Figure
from batchicl.app.summaries.report.wording import NO_CHECKS, counted, percent, visible

# A longer name gets a line of its own above its bar, where space is short.
SHORT_NAME = 14
# This many characters of dates fit under a chart on a phone, counting a gap of so many after each date.
AXIS_CHARACTERS = 48
AXIS_GAP = 5
# With more periods than this, dots are drawn smaller, so that they do not run together.
MOST_LARGE_DOTS = 30
# The tops of a line's scale. Each has a round half.
SCALE_TOPS = (0.02, 0.04, 0.1, 0.2, 0.4, 0.6, 0.8, 1.0)

STYLE = """
svg { display: block; width: 100%; overflow: visible }
.bars { container-type: inline-size; font-size: .9em }
.bars > div { display: grid; grid-template-columns: 6.5em 1fr 8.2em; gap: 0 .5em; align-items: center }
.bars > div { padding: .15em 0 } .bars.long > div { padding: .3em 0 }
.bars.long > div { grid-template-columns: 1fr 8.2em } .bars.long .name { grid-column: 1 / -1 }
@container (min-width: 36em) {
  .bars.long > div { grid-template-columns: 40% 1fr 8.2em } .bars.long .name { grid-column: auto }
}
.bars svg { height: 1em } .value, .name small { white-space: nowrap }
.value b { display: inline-block; min-width: 2.6em; text-align: end }
rect { fill: #8db6e6 } .unchecked rect { fill: #d9e6f6; stroke: #8db6e6 } polygon { fill: #4c8dd644 }
line, polyline { stroke: #1b3f6b; stroke-width: 2; fill: none; vector-effect: non-scaling-stroke }
.plot { padding: .8em 2.1em 1.7em 2.4em } .plot > svg { height: 5.5em }
.plot .grid { stroke: #8885; stroke-width: 1 } text { font-size: 12px; fill: #555 }
circle { fill: #1b3f6b; stroke: #1b3f6b } circle.unchecked { fill: #fff }
"""


def find_top(figures: Sequence[Figure]) -> float:
    """Return the top of a scale that holds these shares and their intervals."""
    values = [value for figure in figures for value in (figure.share, figure.high) if not math.isnan(value)]
    highest = max(values, default=0)
    return next((top for top in SCALE_TOPS if highest <= top), 1.0)


def draw_bars(names: Sequence[str], figures: Sequence[Figure], top: float, marks_unchecked: bool = True) -> str:
    """Draw a named bar for each figure, on a scale from 0 to `top`."""
    rows = []
    for name, figure in zip(names, figures, strict=True):
        is_marked = marks_unchecked and figure.group.is_unchecked
        mark = f" {tag('small', NO_CHECKS)}" if is_marked else ""
        title = f'<span class="name">{tag("bdi", visible(name))}{mark}</span>'
        value = f'<span class="value">{tag("b", percent(figure.share))} {_detail(figure)}</span>'
        opening = '<div class="unchecked">' if is_marked else "<div>"
        rows.append(f"{opening}{title}{_draw_bar(figure, top)}{value}</div>")
    layout = "bars long" if max(map(len, names)) > SHORT_NAME else "bars"
    return f'<div class="{layout}">{"".join(rows)}</div>'


def draw_line(figures: Sequence[Figure], marks_unchecked: bool = True) -> str:
    """Draw shares over time on a scale of their own. The blank group is given in words, apart from the line."""
    periods = [figure for figure in figures if not figure.group.is_blank]
    top = find_top(periods)
    shapes = [_draw_scale(top), _draw_curve(periods, top), _draw_dates(periods)]
    shapes.append(_draw_dots(periods, top, marks_unchecked))
    ends = [periods[0], periods[-1], *(figure for figure in figures if figure.group.is_blank)]
    caption = " · ".join(_describe_end(figure, marks_unchecked) for figure in ends)
    return f'<small>{caption}</small><div class="plot"><svg aria-hidden="true">{"".join(shapes)}</svg></div>'


def _detail(figure: Figure) -> str:
    if figure.has_interval:
        return tag("small", f"({100 * figure.low:.0f} to {100 * figure.high:.0f})")
    return tag("small", counted(figure.count, "row"))


def _draw_bar(figure: Figure, top: float) -> str:
    shapes = "" if math.isnan(figure.share) else f'<rect width="{figure.share / top:.1%}" height="100%"/>'
    if figure.has_interval:
        shapes += f'<line x1="{figure.low / top:.1%}" x2="{figure.high / top:.1%}" y1="50%" y2="50%"/>'
    return f'<svg aria-hidden="true">{shapes}</svg>'


def _describe_end(figure: Figure, marks_unchecked: bool) -> str:
    mark = f" ({NO_CHECKS})" if marks_unchecked and figure.group.is_unchecked else ""
    if figure.group.is_stub:
        mark = f" ({counted(figure.group.rows or 0, 'row')})"
    return f"{tag('b', percent(figure.share))} in {tag('bdi', visible(figure.group.key))}{mark}"


def _draw_scale(top: float) -> str:
    marks = []
    for part in (0, 0.5, 1):
        y = f"{1 - part:.0%}"
        marks.append(f'<line class="grid" x2="100%" y1="{y}" y2="{y}"/>')
        marks.append(f'<text x="-7" y="{y}" dy="4" text-anchor="end">{part * top:.0%}</text>')
    return "".join(marks)


def _draw_curve(periods: Sequence[Figure], top: float) -> str:
    """Draw the line and its band in a frame that stretches, since a polyline takes no percentages."""

    def points(values: list[float]) -> list[str]:
        return [f"{at},{1 - value / top:.3f}" for at, value in enumerate(values) if not math.isnan(value)]

    lower, upper = points([figure.low for figure in periods]), points([figure.high for figure in periods])
    band = f'<polygon points="{" ".join(lower + upper[::-1])}"/>' if lower else ""
    line = f'<polyline points="{" ".join(points([figure.share for figure in periods]))}"/>'
    return f'<svg viewBox="0 0 {len(periods) - 1} 1" preserveAspectRatio="none">{band}{line}</svg>'


def _draw_dots(periods: Sequence[Figure], top: float, marks_unchecked: bool) -> str:
    radius = 3 if len(periods) <= MOST_LARGE_DOTS else 2
    dots = []
    for at, figure in enumerate(periods):
        if math.isnan(figure.share):
            continue
        style = ' class="unchecked"' if marks_unchecked and figure.group.is_unchecked else ""
        place = f'cx="{at / (len(periods) - 1):.1%}" cy="{1 - figure.share / top:.1%}"'
        tip = tag("title", f"{visible(figure.group.key)}: {percent(figure.share)}")
        dots.append(f'<circle{style} {place} r="{radius}">{tip}</circle>')
    return "".join(dots)


def _draw_dates(periods: Sequence[Figure]) -> str:
    """Name as many evenly spaced periods as fit, counting back from the last."""
    names = [visible(figure.group.key).removeprefix("week of ") for figure in periods]
    last = len(names) - 1
    step = math.ceil(last * (max(map(len, names)) + AXIS_GAP) / AXIS_CHARACTERS)
    marks = []
    for at in range(last, -1, -step):
        x = f"{at / last:.1%}"
        marks.append(f'<line class="grid" x1="{x}" x2="{x}" y2="106%"/>')
        marks.append(f'<text x="{x}" y="100%" dy="19" text-anchor="middle">{tag("tspan", names[at])}</text>')
    return "".join(marks)
