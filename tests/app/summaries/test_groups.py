"""How a column becomes groups: dates in every spelling, periods that are named already, and other values."""

import calendar
from datetime import date, datetime, timedelta

import numpy as np
import pandas as pd
import pytest

from batchicl.app.cli.main import main
from batchicl.app.summaries.grouping import dates
from batchicl.app.summaries.grouping.groups import BLANK, find_groups, groups_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
MONTHS = list(calendar.month_name)[1:]


def group_of_each(cells, period=None, order=None, name="x"):
    groups = find_groups(cells, name, period, order)
    return [groups.names[member] for member in groups.members]


@pytest.mark.parametrize(
    "cells",
    [
        ["2026-01-13 10:00:00", "2026-03-04T23:59:59.123+02:00"],
        ["13/01/2026", "04/03/2026 9:15 PM"],
        ["1/13/26", "3/4/26"],
        ["13/01/26", "04/03/26"],
        ["3.1.2026", "04.03.26"],
        ["3.1.26 10:00", "4.3.26 11:00"],
        ["Jan 3, 2026", "4 March 2026 at 5:00"],
        ["Sat, 03 Jan 2026 10:00:00 +0000", "04-Mar-26"],
        ["Jan 3, 26", "Mar 4, 26"],
        ["3. Januar 2026", "2026年3月4日"],
        ["26年1月13日", "2026. 3. 4. 오후 3:04:05"],
        [20260103, "March 2026"],
        [datetime(2026, 1, 3), np.datetime64("2026-03-04")],
        [date(2026, 1, 3), pd.Timestamp("2026-03-04 10:00:00.123456789", tz="Asia/Tokyo")],
        ["2026/01/13 3:04:05 PM GMT+1", "2026/03/04 9:05:09 AM GMT+1"],
        ["1/13/2026, 3:04:05\N{NARROW NO-BREAK SPACE}PM", "3/4/2026, 9:00:00\N{NARROW NO-BREAK SPACE}AM"],
        [f"{day} 2026 15:04:05 GMT+0100 (Central European Standard Time)" for day in ("Tue Jan 13", "Wed Mar 04")],
        ["Tue Jan 13 15:04:05 +0000 2026", "04/Mar/2026:10:00:00 +0000"],
        ["3/Jan/26 9:05 AM", "2026-03-04 10:00:00 UTC"],
        ["20260113T100000Z", "20260304101500"],
        ["202601", "202603"],
        [202601.0, 202603.0],
        ["2026-01", "03/2026"],
        ["2026.01", "03.2026"],
        ["2026.01.13", "2026.03.04"],
    ],
    ids=str,
)
def test_dates_are_read_however_they_are_spelled(cells):
    values = [*cells[::-1], None]
    for names, members, kind in (find_groups(values, "x"), groups_of(values)):
        assert (names, members.tolist(), kind) == (["2026-01", "2026-03", BLANK], [1, 0, 2], "dates")


@pytest.mark.parametrize(
    ("period", "names"),
    [
        (None, ["week of 2025-12-29", "week of 2026-01-05"]),
        ("day", ["2025-12-31", "2026-01-04", "2026-01-05"]),
        ("month", ["2025-12", "2026-01"]),
        ("quarter", ["2025-Q4", "2026-Q1"]),
        ("year", ["2025", "2026"]),
        ("none", ["2026-01-04", "2026-01-05", "2025-12-31"]),
    ],
)
def test_each_period_has_its_names(period, names):
    assert find_groups(["2026-01-04", "2026-01-05", "2025-12-31"], "x", period).names == names


def test_decades_go_by_year_and_too_many_periods_are_refused():
    assert group_of_each(["1990-05-06", "2026-01-04"]) == ["1990", "2026"]
    with pytest.raises(ValueError, match=r"501 periods.*--period year"):
        find_groups(list(pd.date_range("2026-01-01", periods=501)), "x", "day")


@pytest.mark.parametrize(
    ("cells", "period", "reason"),
    [
        (["202601", "202602"], "week", "is a whole month"),
        (["March 2026", "April 2026"], "day", "is a whole month"),
        ([2023, 2024], "month", "are years"),
        (["Q1 2026", "Q2 2026"], "month", "are quarters"),
        ([1, 2, 3], "week", "no dates"),
        ([7, 250, 999], "month", "no dates"),
        (["EU", "US"], "month", "no dates"),
        (["2026-01-04"], "hour", "The period is one of"),
    ],
)
def test_a_period_that_the_values_do_not_have_is_refused(cells, period, reason):
    with pytest.raises(ValueError, match=reason):
        find_groups(cells, "x", period)


@pytest.mark.parametrize(
    "cells",
    [
        [46025, 1772618400],
        ["46025.75", "46085,5"],
        [1767500000000, 1772618400.5],
        [1767500000000000, 1772618400000000000],
    ],
)
def test_serial_numbers_and_unix_times_need_a_period_or_a_telling_title(cells):
    assert group_of_each(cells, "month") == group_of_each(cells, name="created_at") == ["2026-01", "2026-03"]
    with pytest.warns(UserWarning, match=r"may be dates.*2026-01-0.*--period month"):
        assert find_groups(cells, "code").kind != "dates"


@pytest.mark.parametrize(
    ("cells", "readings"),
    [
        (["01/02/2026", "01/03/2026"], r"1 February 2026 \(--date-order dmy\) or 2 January 2026 \(--date-order mdy\)"),
        (["26-01-13", "26-02-01"], r"26 January 2013 \(--date-order dmy\) or 13 January 2026 \(--date-order ymd\)"),
        (["26/01/15", "26/02/14", "26/03/20"], "26 January 2015 .* or 15 January 2026"),
        (["22.04.01", "24.04.01"], "22 April 2001 .* or 1 April 2022 .*--period none"),
        (["2024.1.2", "2024.2.1"], r"a date \(--date-order ymd\) or a version \(--period none\)"),
        (["13/01/2026", "01/13/2026"], "day first in '13/01/2026', and the month first in '01/13/2026'"),
    ],
)
def test_two_readings_are_both_named_and_the_values_can_be_kept(cells, readings):
    with pytest.raises(ValueError, match=readings):
        find_groups(cells, "x")
    with pytest.raises(ValueError, match='period="none"'):
        groups_of(cells)
    assert find_groups(cells, "x", "none").names == groups_of(cells, "none").names == cells


def test_a_stated_order_decides_and_binds():
    assert group_of_each(["01/02/2026", "01/03/2026"], order="dmy") == ["2026-02", "2026-03"]
    assert group_of_each(["01/02/2026", "2026-03-04", "2026/04/05"], "month", "mdy") == [
        "2026-01",
        "2026-03",
        "2026-04",
    ]
    assert groups_of(["26-01-13", "26-02-01"], "day", "ymd").names == ["2026-01-13", "2026-02-01"]
    assert group_of_each(["2024.1.2", "2024.5.1"], order="ymd") == ["2024-01", "2024-05"]
    with pytest.raises(ValueError, match="'03/20/2026' does not fit --date-order dmy"):
        find_groups(["01/05/2026", "03/20/2026"], "x", order="dmy")


@pytest.mark.parametrize("form", ["%d.%m.%y", "%y-%m-%d", "%d-%m-%y", "%m/%d/%y", "%y/%m/%d", "%d/%m/%Y %H:%M"])
def test_a_month_of_days_shows_its_own_order(form):
    days = pd.date_range("2026-01-01", "2026-01-31")
    assert group_of_each(list(days.strftime(form)), "day") == list(days.strftime("%Y-%m-%d"))


def test_what_is_no_date_among_dates_is_named_and_counts_as_blank():
    cells = ["13/01/2026", "14/01/2026", "15/03/2026", "16/03/2026", "31/02/2026", "2026-13-01", *["n/a"] * 9]
    with pytest.warns(UserWarning, match="count as blank: 31/02/2026, 2026-13-01, n/a"):
        assert group_of_each(cells) == ["2026-01"] * 2 + ["2026-03"] * 2 + [BLANK] * 11
    with pytest.warns(UserWarning, match="count as blank: 0001-01-01"):
        assert group_of_each(["0001-01-01T00:00:00Z", "2026-03-01T00:00:00+05:00"]) == [BLANK, "2026-03"]
    assert groups_of(list(np.array(["2026-01-01", "NaT"], "datetime64[ns]"))).names == ["2026-01", BLANK]


@pytest.mark.parametrize(
    ("cells", "month"),
    [
        (["2026-01-31T20:00:00-08:00", "2026-02-01T04:00:00Z"], "2026-02"),
        (["2026-01-31T23:30:00Z", "2026-02-01T00:30:00+01:00"], "2026-01"),
        (["2026/02/01 1:00:00 AM GMT+2", "2026/01/31 6:00:00 PM GMT-5"], "2026-01"),
    ],
)
def test_one_instant_in_several_zones_is_in_one_period(cells, month):
    with pytest.warns(UserWarning, match="several zones"):
        assert group_of_each(cells, "month") == [month, month]


def test_with_one_zone_and_its_summer_time_a_date_counts_as_written():
    assert group_of_each(["2026-02-01T00:30+01:00", "2026-07-01T00:30+02:00"]) == ["2026-02", "2026-07"]
    assert group_of_each(["2026/01/31 11:30:00 PM GMT-5", "2026/06/30 11:30:00 PM GMT-4"]) == ["2026-01", "2026-06"]


@pytest.mark.parametrize("form", ["%Y/%m/%d %I:%M:%S %p", "%d %b %Y %H:%M"])
def test_many_timestamps_are_right_with_a_few_parsed_for_each_day(form, monkeypatch):
    parsed, parse = [], dates._parse
    monkeypatch.setattr(dates, "_parse", lambda text, order: parsed.append(text) or parse(text, order))
    instants = pd.date_range("2026-01-28", periods=4000, freq="127s")
    zones = {"GMT+5:30": timedelta(hours=5.5), "GMT-8": timedelta(hours=-8)}
    cells = [f"{text} {zone}" for zone, offset in zones.items() for text in (instants + offset).strftime(form)]
    with pytest.warns(UserWarning, match="several zones"):
        assert group_of_each(cells, "day") == list(instants.strftime("%Y-%m-%d")) * 2
    assert len(parsed) < 100


def test_past_the_limits_dates_are_refused_unless_they_are_iso(monkeypatch):
    monkeypatch.setattr(dates, "MAX_PARSED", 40)
    monkeypatch.setattr(dates, "MAX_FAILURES", 2)
    days = pd.date_range("2026-01-01", periods=50)
    assert find_groups(list(days.strftime("%Y-%m-%dT10:00Z")), "x").names == ["2026-01", "2026-02"]
    with pytest.raises(ValueError, match="the limit is 40"):
        find_groups(list(days.strftime("%d %b %Y")), "x")
    with pytest.raises(ValueError, match="Over 2 values in x cannot be read as dates, such as 40/01/2026"):
        find_groups([*days, "40/01/2026", "41/01/2026", "42/01/2026"], "x")


@pytest.mark.parametrize(
    "names",
    [
        [2023, 2025, 2026],
        list(range(1, 13)),
        MONTHS,
        ["Nov", "Dec", "Jan", "Feb"],
        ["2025-W52", "2026-W01", "2026-W12"],
        ["Q4 2025", "Q1 2026", "Q2 2026"],
        ["2025Q4", "2026Q1"],
        ["H2 2025", "H1 2026"],
        ["FY25", "FY26"],
        ["2010-11", "2011-12", "2012-13"],
        ["Week 2", "Week 10"],
        ["Q1", "Q3"],
    ],
    ids=str,
)
def test_named_periods_keep_their_names_and_are_put_in_order(names):
    for groups in (find_groups(list(map(str, names[::-1])), "x"), groups_of(names[::-1])):
        assert (groups.names, groups.kind) == (names, "dates")
        assert groups.members.tolist() == list(range(len(names)))[::-1]


def test_small_numbers_are_months_by_the_period_or_the_title():
    for groups in (find_groups([3, 1, 2, 1], "x", "month"), find_groups([3, 1, 2, 1], "the column 'Month'")):
        assert (groups.names, groups.kind) == ([1, 2, 3], "dates")
    assert find_groups([2024, 2023], "x", "year").names == [2023, 2024]
    assert groups_of(MONTHS[3:] + MONTHS[:3]).names == MONTHS[3:] + MONTHS[:3]


@pytest.mark.parametrize(
    ("values", "names", "kind"),
    [
        ([2, 0, 1, 0], [0, 1, 2], "sequence"),
        ([2.0, np.nan, 1.0, 2.0], [1, 2, BLANK], "sequence"),
        (["old", "old", None, "new", "new"], ["old", "new", BLANK], "sequence"),
        (["old", "new", "old"], ["old", "new"], "categories"),
        ([10, 30, 10, 20], [10, 20, 30], "categories"),
        ([201301, 110001, 201301], [110001, 201301], "categories"),
        (["EU", "EU"], ["EU"], "categories"),
        ([None, None], [None], "categories"),
        (["1.2.10", "1.3.11"] * 2, ["1.2.10", "1.3.11"], "categories"),
        (["v2024.1.2", "v2024.2.1"] * 2, ["v2024.1.2", "v2024.2.1"], "categories"),
        (["May", "shift 10:00"] * 2, ["May", "shift 10:00"], "categories"),
    ],
)
def test_other_values_are_a_sequence_or_categories(values, names, kind):
    for groups in (find_groups(values, "x"), groups_of(values)):
        assert (groups.names, groups.kind) == (names, kind)


def test_a_files_spellings_are_merged_and_a_programs_values_are_not():
    assert group_of_each(["EU", "us", "eu ", "EU"]) == ["EU", "us", "EU", "EU"]
    assert groups_of(["EU", "eu", "EU"]).names == ["EU", "eu"]
    assert groups_of(["2", "1", "2"]).names == ["2", "1"]
    assert groups_of([True, False, True]).kind == "categories"


def test_nearly_distinct_values_are_never_groups_in_silence():
    ids = [f"ticket {number}" for number in range(600)]
    with pytest.warns(UserWarning, match=r"6 different values in the 6 rows.*Ids"):
        assert find_groups(ids[:6], "x").names == ids[:6]
    with pytest.raises(ValueError, match=r"Ids.*--period none"):
        find_groups(ids[:40], "x")
    with pytest.raises(ValueError, match="could not be read"):
        groups_of([f"day {number}, 10:30" for number in range(40)])
    with pytest.raises(ValueError, match="limit is 500"):
        find_groups(ids * 3, "x")
    assert groups_of(ids[:40], "none").names == ids[:40]


def test_the_command_tells_files_of_one_name_apart_and_passes_its_flags_on(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    files = ["old/out.csv", "new/out.csv"]
    for name, day in zip(files, ["25-12-13", "26-01-14"], strict=True):
        (tmp_path / name).parent.mkdir()
        rows = {"text": ["my invoice is wrong", "I cannot log in"], "prediction": ["billing", "login"], "sent": day}
        pd.DataFrame(rows).to_csv(name, index=False)

    def groups(*flags):
        assert main(["summarise", *files, *flags, "--report", "report.csv"]) == 0
        return list(pd.read_csv("report.csv", dtype=str)["Group"].unique())

    assert groups() == files
    assert groups("--by", "sent", "--date-order", "ymd", "--period", "year") == ["2025", "2026"]
    assert main(["summarise", *files, "--date-order", "ymd"]) == 2
    assert "--date-order needs a column" in capsys.readouterr().err
