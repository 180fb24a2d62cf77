import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fem_inverse.tables import Column, read_readings, read_table

pytestmark = pytest.mark.serial

CLEAN = "x,time,value,sigma\n0.5,1,-0.001,0.1\n1.5,2,2.25,0.2\n"
EXPECTED = {"x": [0.5, 1.5], "time": [1, 2], "value": [-0.001, 2.25], "sigma": [0.1, 0.2]}
ROWS = CLEAN.partition("\n")[2]
FORMS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": 'x,t,value,sd\n"0,5",1,"-0,001","0,1"\n"1,5",2,"2,25","0,2"',
    "tabs": CLEAN.replace(",", " \t"),
    "bars": CLEAN.replace(",", " | "),
    "blanks": CLEAN.replace(",", "   ").replace("\n", " \n  "),
    "blanks and decimal commas": CLEAN.replace(",", " ").replace(".", ","),
    "blanks and units": "x [m] t (s) value σ\n" + ROWS.replace(",", " "),
    "numpy header": "# " + CLEAN.replace(",", " "),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "titles": "Measurement, first value\nThickness,2.5\n\n" + CLEAN,
    "comments": "# x, value\n"
    + CLEAN.replace("\n", " # fine\n# a value, 3\n").replace(" # fine", "", 1),
    "headers": ' X , "Time",VALUE ,"Std. Dev."\n' + ROWS,
    "units": "x_µm,t_in_ms,signal_V,standard error [V]\n" + ROWS,
    "row of units": "x,time,value,sigma\nmm,s,[K],K\n" + ROWS,
    "blank rows": CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "ragged": CLEAN.replace("sigma", "sigma,note").replace("0.1\n", '0.1,"a,\nb"\n'),
    "introduced header": "#Columns: " + CLEAN.replace(",", " "),
    "commas in the header alone": "# x (m), t (s), value, std dev\n" + ROWS.replace(",", " "),
    "names of several words": "% pos x  Time (s)  value (K) standard error\n"
    + ROWS.replace(",", "  "),
    "units that are dashes": "x,time,value,sigma\n-,,-,-\n" + ROWS,
    "rows under the header": "x,time,value,sigma\nm,s,m s-1,m s-1\nSmp,,Avg,Std\n" + ROWS,
    "totals": CLEAN + "Total,3,2.249,\n",
    "notes after some rows": CLEAN.replace("0.1\n", "0.1,windy\n").replace(",", ";"),
    "minus and Fortran": CLEAN.replace("-0.001", "−1.0D-3"),
}


@pytest.fixture
def read(tmp_path):
    def read(text, *args, **options):
        (tmp_path / "table.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        return read_readings(tmp_path / "table.csv", *args, **options)

    return read


def as_lists(table):
    return {key: values.tolist() for key, values in table.columns.items()}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_table(read, form):
    table = read(FORMS[form])
    assert (as_lists(table), table.skipped) == (EXPECTED, 0)
    lines = FORMS[form].split("\n")
    assert ["25" in lines[n - 1] for n in table.lines] == [False, True]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_can_be_read_by_position(read, form):
    assert as_lists(read(FORMS[form], {key: i for i, key in enumerate(EXPECTED)})) == EXPECTED


def test_rows_without_a_value_are_skipped_and_counted(read):
    table = read("value,x,sigma\n,1,0\nNaN,2,\n\n4,3,1\n NA ,?,1\n#N/A,5,1\n")
    assert as_lists(table) == {"x": [3], "value": [4], "sigma": [1]}
    assert (table.lines.tolist(), table.skipped) == ([5], 4)


def test_labels_stay_text_and_components_are_integers(read):
    table = read("experiment,component,value\n01,0,1\nNA,1.0,2\n#3,2,3\na\u0308\u00a0b ,0,4")
    assert table.columns["experiment"].tolist() == ["01", "NA", "#3", "ä b"]
    assert table.columns["component"].dtype.kind == "i"


@pytest.mark.parametrize(
    ("text", "columns", "expected"),
    [
        ("x,y,z\n1,2,3", {"value": "z"}, {"x": [1], "y": [2], "value": [3]}),
        ("t,T\n1,2", {"value": "T"}, {"time": [1], "value": [2]}),
        ("T [K],y_model,value\n1,2,3", None, {"value": [3]}),
        ("x,u\n1,2", {"value": 1}, {"x": [1], "value": [2]}),
        ("x,value\n,2", {"x": None}, {"value": [2]}),
        ("1,2\n3,4", {"value": 0}, {"value": [1, 3]}),
        ("value\n1,5\n2", None, {"value": [1.5, 2]}),
        ("x;value\n1,234;0,5", None, {"x": [1.234], "value": [0.5]}),
        ("x;value\n1.234,5;1 000", None, {"x": [1234.5], "value": [1000]}),
        ("a b c\n1 2 3\n4 5", {"value": 1}, {"value": [2, 5]}),
        ('"x";"value"\n"1";0,1;5\n"2";0,2;6', None, {"x": [0.1, 0.2], "value": [5, 6]}),  # R
        ('"x" "value"\n"a" 0.1 5\n"b" 0.2 6', None, {"x": [0.1, 0.2], "value": [5, 6]}),
        ("Probe ID  x  value  air\n1 0.2 3 20", None, {"x": [0.2], "value": [3]}),
        ("Depth, m,value,air\n1,3,20", None, {"value": [3]}),
        ("% Inlet T (K)   p (Pa)   v (m/s)\n300   7   1", {"value": "p"}, {"value": [7]}),
        ("probe,value\n#1a,1\n# 2,2\nS3,3", None, {"value": [1, 2, 3]}),
        ("probe,value\n#1,1\n#2,2", None, {"value": [1, 2]}),
        ("probe,value\nS1,1\n#S2,2\nS3,3", None, {"value": [1, 3]}),
        ("row,value\n1,1\n#2,2\n3,3", None, {"value": [1, 3]}),
        ("kind,value\ntotal,1\ntotal,2\nfree,3", None, {"value": [1, 2, 3]}),
        ("value [°C],sd (K)\n1,2", None, {"value": [1], "sigma": [2]}),
        ("value (µm),sd (n=3)\n1,2", None, {"value": [1], "sigma": [2]}),
    ],
)
def test_columns_and_numbers_are_told_apart(read, text, columns, expected):
    assert as_lists(read(text, columns)) == expected


def test_options_settle_what_the_file_does_not(read):
    assert as_lists(read("x;value\n1;1,234", decimal=","))["value"] == [1.234]
    assert as_lists(read("x;value\n1;1,234", decimal="."))["value"] == [1234]
    assert as_lists(read(CLEAN.encode("utf-16"), encoding="utf-16")) == EXPECTED


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        (CLEAN.replace("0.2\n", "0\n"), None, "line 3: sigma is 0.*positive"),
        (CLEAN.replace("2.25", "2.2x"), None, "line 3, column 'value': '2.2x'"),
        (CLEAN.replace("-0.001", "oops"), None, "line 2, column 'value': 'oops'"),
        (CLEAN.replace("-0.001", "oops"), {"value": 2}, "line 2, column 'value': 'oops'"),
        (CLEAN.replace("2.25", "inf"), None, "line 3.*not a finite number"),
        (CLEAN.replace("1.5", ""), None, "line 3, column 'x': x is missing"),
        (CLEAN.replace(",0.2\n", "\n"), None, "line 3.*sigma is missing"),
        (CLEAN.replace("value", "u"), None, "no column for 'value'.*'u'.*columns="),
        (CLEAN, {"time": "when"}, "no column for 'time'.*'when'"),
        (CLEAN, {"time": 9}, "position 9"),
        (CLEAN, {"value": 9}, "position 9"),
        (CLEAN, {"when": 1}, "key 'when'"),
        (CLEAN, {"time": -1}, "position from 0"),
        ("value,standard_error,sd\n1,2,3", None, "'standard_error' and 'sd'.*columns="),
        ("value,value\n1,2", None, "columns={'value': 0}"),
        ("x;value\n1;1,234", None, "line 2: '1,234'.*decimal="),
        ("x;value\n0,5;1\n1;2.5", None, "line 3.*'2.5'.*decimal mark"),
        ("x,value\n0,5,1,5", None, "line 2 has more cells"),
        ("x value n\n1 2\n1 2 3", None, "line 2 has fewer cells"),
        ('x,value\n1,2\n1,"2\n3,4', None, "line 3 opens a quote"),
        ("component,value\n0.5,1", None, "line 2: component is 0.5"),
        ("x,value\n1,\n", None, "no row has a value"),
        ("x,value\n", None, "no rows"),
        ("", None, "empty"),
        ("x\tvalue\n1\t0.1\t5\n2\t0.2\t6", None, "line 2 has more cells.*row.names"),
        ("Sensor ID x value air\n1 0.2 3 20", None, "5 words but the rows have 4"),
        ("well,value\nsouth,1\n#north,2", None, "line 3 may be a comment.*'#north'"),
        ("experiment,x,value\nA,1,1\nA,2,2\nTotal,3,3", None, "line 4 has the label 'Total'"),
        ("well,value\nA,1\nA,2\nA total,3\nB,4", None, "line 4 has the label 'A total'"),
        ("# t,value\n1,2\n# t,laser\n1,3", None, "line 3 starts another table"),
        ("value [K],sigma [mK]\n300,50", None, "'sigma .mK.' must have the same unit"),
        ("value,uncertainty (%)\n300,50", None, "same unit"),
        ("value,sigma\nV,mV\n300,50", None, "same unit"),
        ("value,uncertainty (k=2)\n300,50", None, "same unit"),
        ("value,experiment\n1,A\n2,A\n3,Total", None, "line 4 has the label 'Total'"),
        ("x_mm,y_m,value\n1,2,3", None, "'x_mm' and 'y_m'"),
        (b"PK\x03\x04\xff", None, "workbook"),
        (CLEAN.encode("utf-16-le"), None, "encoding="),
    ],
)
def test_errors_name_the_place_and_the_remedy(read, text, columns, message):
    with pytest.raises(ValueError, match=message):
        read(text, columns)


def test_general_table(tmp_path):
    (tmp_path / "a.txt").write_text("Gauges\nName;Depth (m)\nweir 1;0,25\n")
    wanted = {
        "gauge": Column(("name",), text=True),
        "h": Column(("depth", "h")),
        "q": Column(("discharge",), required=False),
    }
    assert as_lists(read_table(tmp_path / "a.txt", wanted)) == {"gauge": ["weir 1"], "h": [0.25]}


finite = st.floats(allow_nan=False, allow_infinity=False)


@given(
    st.lists(st.tuples(finite, finite), min_size=1, max_size=8),
    st.sampled_from([",.", ";,", ";.", "\t,", "\t.", " ,", " ."]),
)
def test_numbers_come_back_exactly(read, rows, style):
    separator, mark = style
    lines = ["x value", "0.5 0.5", *(f"{x!r} {value!r}" for x, value in rows)]
    table = read("\n".join(lines).replace(".", mark).replace(" ", separator))
    assert list(zip(*as_lists(table).values(), strict=True))[1:] == rows


def test_instrument_export(reference_data):
    folder = reference_data / "laser_flash"
    time, value = np.loadtxt(folder / "tungsten_228.csv", delimiter=",", skiprows=1).T.tolist()
    for table in (
        read_readings(folder / "Rob_Training1_1_228.TXT", {"time": 0, "value": 1}),
        read_readings(folder / "Rob_Training1_1_228.TXT", {"value": "rise"}),
        read_readings(folder / "tungsten_228.csv"),
    ):
        assert as_lists(table) == {"time": time, "value": value}


def test_published_table_with_two_kinds_of_sigma(reference_data):
    table = read_readings(reference_data / "pom1" / "profile.csv", {"sigma": "standard_error"})
    assert len(table.lines) == 60
    assert [values[0] for values in table.columns.values()] == [-5.813, 0.058, 0.00171428571429]
