"""Tables as loggers and spreadsheets write them: wide, dated, with markers, in any container."""

import datetime as dt
import unicodedata

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fem_inverse as fi

pytestmark = pytest.mark.serial

LOGGER = """"TOA5","Field","CR300","17"
"TIMESTAMP","RECORD","Top","Deep"
"TS","RN","Deg C","Deg C"
"","","Avg","Smp"
"2024-02-28 23:00:00",0,4.5,7
"2024-02-29 00:30:00",1,-9999,7.25
"2024-03-01 00:00:00",2,"NAN",7.5
"""
WIDE = {"time": "TIMESTAMP", "value": ["Top", "Deep"]}


@pytest.fixture
def write(tmp_path):
    def write(text):
        (tmp_path / "table.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        return tmp_path / "table.csv"

    return write


def as_lists(table):
    return {key: values.tolist() for key, values in table.columns.items()}


@pytest.mark.parametrize("columns", [WIDE, {"time": 0, "value": [2, 3]}])
def test_a_loggers_file_gives_readings_that_know_their_line_and_sensor(write, columns):
    path, at = write(LOGGER), {"Top": [0, 0.1], "Deep": [0, 0.5]}
    clock = {"origin": "2024-02-28 22:00", "time_unit": "h"}
    data = fi.read_measurements(path, columns, at=at, sigma=0.1, missing=-9999, **clock)
    assert data.values.tolist() == [4.5, 7, 7.25, 7.5] and data.skipped == 2
    assert data.observation.times.tolist() == [1, 1, 2.5, 26]
    assert data.observation.x[:, 1].tolist() == [0.1, 0.5, 0.5, 0.5]
    assert data.describe(2) == f"line 6 of {path}, sensor Deep"


def test_origins_survive_new_values_and_the_split_into_experiments(write):
    path = write("experiment,sensor,value\nA,p,1\nB,q,2\n\nA,q,3\n")
    data = fi.read_measurements(path, at={"p": 0.1, "q": 0.2}, sigma=1.0)
    part = data.with_values([4, 5, 6]).by_experiment()["A"].with_values([7, 8])
    assert (part.file, part.lines.tolist(), part.sensor.tolist()) == (str(path), [2, 5], ["p", "q"])
    assert part.observation.x.ravel().tolist() == [0.1, 0.2]
    assert fi.Measurements([0.1], [1], 1).describe(0) == "reading 0"


def test_replicates_have_their_own_sigma_and_factors_change_units(write):
    path = write("x_mm,y_mm,a [K],b [K],sa [mK],sb [mK]\n1,2,3,4,10,20\n5,6,,8,,30\n")
    columns = {"value": ["a", "b"], "sigma": ["sa", "sb"]}
    table = fi.read_readings(path, columns, factors={"x": 1e-3, "sigma": 1e-3})
    assert table.columns["y"] == pytest.approx([0.002, 0.002, 0.006])
    assert table.columns["sigma"] == pytest.approx([0.01, 0.02, 0.03])
    drawdown = fi.read_readings(write("value,sd\n30,2\n"), factors={"value": -0.5})
    assert as_lists(drawdown) == {"value": [-15], "sigma": [1]}


@pytest.mark.parametrize(
    ("first", "second", "options", "seconds"),
    [
        ("2024-01-05T10:00:00", "2024-01-05T10:00:01.25", {}, 1.25),
        ("2024/01/05", "2024/01/06 01:00", {}, 90_000),
        ("2024-03-31 01:30+01:00", "2024-03-31 03:30+02:00", {}, 3600),
        ("31.01.2024 23:00", "01.02.2024 00:00", {}, 3600),
        ("1/31/2024 11:00 PM", "2/1/2024 12:30 AM", {}, 5400),
        ("01/02/2024", "01/03/2024", {"dayfirst": True}, 29 * 86400),
        ("01/02/24", "01/03/24", {"dayfirst": False}, 86400),
        ("5-Jan-24 10:00", "6-Jan-24 10:00", {}, 86400),
        ("Jan 5, 2024", "Feb 5, 2024", {}, 31 * 86400),
        ("10:00", "10:30", {}, 1800),
        ("00:00:10", "36:00:10,5", {}, 36 * 3600 + 0.5),
        ("00:10", "01:30", {"time_format": "%M:%S"}, 80),
        ("20240105", "20240106", {"time_format": "%Y%m%d"}, 86400),
    ],
)
def test_dates_and_clock_times_are_counted(write, first, second, options, seconds):
    table = fi.read_readings(write(f"time;value\n{first};1\n{second};2\n"), **options)
    assert table.columns["time"].tolist() == [0, seconds]


@pytest.mark.parametrize("separator", [",", " "])
@pytest.mark.parametrize("name", ["Date", "Time"])
def test_dates_and_clock_times_in_two_columns_are_read_together(write, name, separator):
    text = "Date,Time,value\n2024-01-05,23:00:00,1\n2024-01-06,01:00:00,2\n".replace(",", separator)
    clock = {"origin": dt.datetime(2024, 1, 5), "time_unit": "h"}
    assert fi.read_readings(write(text), {"time": name}, **clock).columns["time"].tolist() == [
        23,
        25,
    ]


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("Time,Well,Date,value\n10:00,A,2024-01-05,1\n11:00,A,2024-01-06,2", "Time"),
        ("Date,Time,value\n2024-01-05 00:00:00,10:00,1\n2024-01-06 00:00:00,11:00,2", "Date"),
        ("time value\n2024-01-05 10:00 1\n2024-01-06 11:00 2", "time"),
        ("Date,Elapsed,value\n2024-01-05,00:00:00,1\n2024-01-06,25:00:00,2", "Elapsed"),
    ],
)
def test_no_day_is_lost_or_counted_twice(write, text, name):
    table = fi.read_readings(write(text), {"time": name}, time_unit="h")
    assert as_lists(table) == {"time": [0, 25], "value": [1, 2]}


def test_a_header_of_numbers_is_no_row_of_readings(write):
    expected = {"time": [1, 1], "value": [5, 6], "sensor": ["0.1", "0.2"]}
    for columns in ({"value": [1, 2]}, {"time": 0, "value": [1, 2]}, {"value": ["0.1", "0.2"]}):
        assert as_lists(fi.read_readings(write("time,0.1,0.2\n1,5,6"), columns)) == expected
    unnamed = pd.DataFrame([[1, 5], [2, 6]])
    assert as_lists(fi.read_readings(unnamed, {"x": 0, "value": 1})) == {
        "x": [1, 2],
        "value": [5, 6],
    }


moments = st.datetimes(dt.datetime(1950, 1, 1), dt.datetime(2100, 1, 1))
FORMATS = ["%Y-%m-%d %H:%M:%S", "%d.%m.%Y %H:%M:%S", "%m/%d/%Y %I:%M:%S %p", "%d %b %Y %H:%M:%S"]


@given(st.lists(moments, min_size=1, max_size=3), st.sampled_from(FORMATS))
def test_dates_are_read_right_or_the_order_is_asked_for(write, times, form):
    times = [time.replace(microsecond=0) for time in times]
    path = write("time,value\n" + "".join(f"{time:{form}},1\n" for time in times))
    try:
        table = fi.read_readings(path, origin="2000-01-01")
    except ValueError as error:
        assert "dayfirst=" in str(error) and max(time.day for time in times) <= 12
        table = fi.read_readings(path, origin="2000-01-01", dayfirst=form.startswith("%d"))
    expected = [(time - dt.datetime(2000, 1, 1)).total_seconds() for time in times]
    assert table.columns["time"] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("time,value\n01/02/2024,1", {}, "line 2.*01 February 2024 or 02 January 2024.*dayfirst"),
        ("time,value\n13/01/2024,1\n01/14/2024,1", {}, "is no date like the others"),
        ("time,value\n2024-01-05,1\n10:00,1", {}, "line 3.*no date or time like"),
        ("time,value\n2024-01-05 10:00Z,1", {"origin": "2024-01-05"}, "time zone"),
        ("time,value\n10:00,1", {"origin": "2024-01-05"}, "must have a date"),
        ("time,value\n23:50,1\n00:10,2", {}, "line 3.*next day"),
        ("time,value\n08:00,1\n16:00,2\n08:00,3", {}, "line 4.*next day"),
        ("time,value\n00:10,1\n01:30,2", {}, "hours or minutes"),
        ("time,value\n45000.5,1", {"time_unit": "h"}, "no time column of dates.*factors="),
        ("time,value\n10:00,1", {"time_unit": "weeks"}, "unit of time"),
        ("time,value\n10:00,1", {"origin": "first"}, "time_unit='h'"),
        ("value\n1\n-9999\n2", {}, "line 3.*missing=-9999"),
        ("value\n1\n9.96921e+36\n2", {}, "looks like a gap"),
        ("value\n1\nERR\n", {}, "missing="),
        ("sensor,value\nP3,1", {"at": {"P1": 0.1}}, "no position for the sensor 'P3' in line 2"),
        ("value\n1", {"at": {"P1": 0.1}}, "at= names sensors"),
        ("a [K],b [V]\n1,2", {"columns": {"value": ["a", "b"]}}, "each unit on their own"),
        ("a,b\n1,2", {"columns": {"value": ["a", "a"]}}, "each column once"),
        ("value\n1", {"factors": {"valu": 2}}, "factors takes"),
        ("value\n1", {"sheet": 1}, "no workbook"),
    ],
)
def test_what_is_ambiguous_is_refused_with_the_remedy(write, text, options, message):
    with pytest.raises(ValueError, match=message):
        fi.read_measurements(write(text), **{"at": 0.0} | options)


def test_markers_are_gaps_only_among_the_values(write):
    path = write("time,value\n0,1\n1,0\n2,ERR\n3,-9999.0\n")
    assert as_lists(fi.read_readings(path, missing=[0, "ERR", "-9999"])) == {
        "time": [0],
        "value": [1],
    }
    assert fi.read_readings(write("value\n1\n-9999\n"), missing=[]).skipped == 0
    assert fi.read_readings(write("value\n990\n999\n900\n")).skipped == 0


@given(
    st.text("aäöüÄßéñµ°²±–€’", min_size=1, max_size=4),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_what_excel_saves_on_windows_is_decoded(write, label, encoding):
    text = f"experiment;value\r\n{label};0,5\r\n"
    if encoding == "cp1252" and "\ufffd" not in text.encode(encoding).decode(errors="replace"):
        return  # these few bytes are also valid UTF-8, which no reader could tell
    table = fi.read_readings(write(text.encode(encoding)))
    assert as_lists(table) == {"value": [0.5], "experiment": [label]}


@given(st.text(st.characters(categories=["L", "Sm"], min_codepoint=128), min_size=1, max_size=3))
def test_utf8_is_never_taken_for_another_encoding(write, label):
    table = fi.read_readings(write(f"experiment,value\n{label},1\n"))
    assert table.columns["experiment"].tolist() == [unicodedata.normalize("NFC", label)]


FRAME = pd.DataFrame(
    {
        "experiment": ["#a", "NA", "two\nlines"],
        "time": pd.to_datetime(["2024-01-05 00:00", "2024-01-05 06:00", "2024-01-06 00:00"]),
        "value": [1 / 3, np.nan, 1.234],
    }
)
EXPECTED = {"time": [0, 86400], "value": [1 / 3, 1.234], "experiment": ["#a", "two lines"]}


@pytest.mark.parametrize("frame", [FRAME, FRAME.set_index("time"), FRAME.convert_dtypes()])
def test_a_dataframe_is_read_like_a_file(frame):
    table = fi.read_readings(frame)
    assert (as_lists(table), table.lines.tolist(), table.skipped) == (EXPECTED, [0, 2], 1)
    with pytest.raises(ValueError, match="the DataFrame: row 1, column 'value': 'inf'"):
        fi.read_readings(frame.assign(value=[1, np.inf, 2]))


def test_a_workbook_is_read_from_the_sheet_that_has_the_columns(tmp_path):
    path = tmp_path / "book.xlsx"
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"Notes": ["none"]}).to_excel(book, sheet_name="about")
        FRAME.to_excel(book, sheet_name="data", startrow=2, startcol=1, index=False)
    table = fi.read_readings(path)
    assert (as_lists(table), table.lines.tolist()) == (EXPECTED, [4, 6])
    with pd.ExcelWriter(path, mode="a") as book:
        FRAME[2:].to_excel(book, sheet_name="more")
    with pytest.raises(ValueError, match=r"'data' and .*'more' both.*sheet="):
        fi.read_readings(path)
    assert fi.read_readings(path, sheet="more").columns["value"].tolist() == [1.234]


def test_headers_that_are_marked_as_comments_are_found(write):
    path = write("##Shot\n#Thickness/mm,2.0\n\n#Time/ms,#Signal/V\n0,0.5\n2.5,1\n")
    for columns in (None, {"time": "#Time/ms", "value": "Signal/V"}):
        assert as_lists(fi.read_readings(path, columns)) == {"time": [0, 2.5], "value": [0.5, 1]}


def test_field_and_laboratory_files_are_read_untouched(reference_data):
    for path in (reference_data / "pumping_tests").glob("[dp]*.txt"):
        data = fi.read_measurements(path, {"value": "head"}, at=30.0, factors={"time": 2})
        assert np.array_equal(np.c_[data.observation.times / 2, data.values], np.loadtxt(path))
    for path in (reference_data / "scratch_assay").glob("*.csv"):
        counts = ["Num_Cells1", "Num_Cells2", "Num_Cells3"]
        data, frame = (
            fi.read_measurements(path, {"x": "Position", "value": counts}),
            pd.read_csv(path),
        )
        assert np.array_equal(data.values, np.ravel(frame[counts]))
        assert np.array_equal(data.observation.times, frame["Time"].repeat(3))


@pytest.mark.parametrize("kind", [np.float64, np.float32])
@pytest.mark.parametrize(
    "markers", [[-99.99], [-999.9], [-32768], [65535], [-9999, -7999], [-7999, 7999]]
)
def test_no_usual_marker_is_read_as_a_value(markers, kind):
    frame = pd.DataFrame({"value": np.array([-1.5, *markers, 2.5], kind)})
    for given_markers in (None, markers[1:] or "ERR"):
        with pytest.raises(ValueError, match=f"looks like a gap.*{markers[0]}"):
            fi.read_readings(frame, missing=given_markers)
    assert as_lists(fi.read_readings(frame, missing=markers)) == {"value": [-1.5, 2.5]}
    assert fi.read_readings(frame, missing=[]).skipped == 0


def test_replicates_under_one_header_are_different_sensors(write):
    table = fi.read_readings(write("time,WT,WT,KO\n1,2,3,4\n"), {"value": [2, 1, 3]})
    assert as_lists(table) == {
        "time": [1] * 3,
        "value": [3, 2, 4],
        "sensor": ["WT 2", "WT 1", "KO"],
    }


def test_a_day_may_end_at_24_hours(write):
    path = write(
        "time,value\n2024-01-05 23:00:00,1\n2024-01-05 24:00:00,2\n2024-01-06 01:00:00,3\n"
    )
    assert fi.read_readings(path, time_unit="h").columns["time"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("cell", ["<0.05", "ND", "<LOD", "bdl"])
def test_a_reading_below_a_limit_is_not_to_be_removed(write, cell):
    with pytest.raises(ValueError, match=r"line 3.*noise\.Censored"):
        fi.read_readings(write(f"time,value\n1,0.3\n2,{cell}\n"))
