import csv
import gzip
import io

import numpy as np
import pandas as pd
import pytest
from astropy.table import Table
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from jaxlpa._cli.table_options import select_columns
from jaxlpa._io.tables.read import read_table
from jaxlpa._io.tables.rows import SEPARATORS, TokenizedText
from jaxlpa._io.tables.write import encode_with_new_columns, encode_with_replacements

SLOW = pytest.mark.slow


def parse_text(text, file_encoding="utf-8", **options):
    return read_table(text.encode(file_encoding), "in.csv", **options)


def parse_xy(text, x_keys=(), date_format=None, **options):
    """Return x and the y columns, keyed by lowercase name, that a command selects in `text`."""
    table = parse_text(text, **options)
    selection = select_columns(table, x_keys, (), date_format)
    return selection.x, {
        table.get_name(column).lower(): table.parse_measurements(column)
        for column in selection.y_columns
    }


def encode_table(table, **new_columns):
    """Encode `table` and `new_columns` in the dialect of `table`."""
    return encode_with_new_columns(
        table, {name: np.array(values) for name, values in new_columns.items()}, table.dialect
    )


@pytest.mark.parametrize(
    "text",
    [
        "t,v\n1,1.5\n2,\n3,-2500.0\n",
        "\ufefft,v\r\n1,1.5\r\n\r\n2,NA\r\n,\r\n3,-2.5e+03",
        "t;v\n1;1,5\n2;n/a\n3;-2.500,0\n",
        "t\tv\n1\t1,5\n2\tNaN\n3\t\u22122500\n",
        "# logged\n# t v\n  1   1.5\n  2   nan\n  3\t-2500\n",
        "Flow at the weir, north side, 2024\n\nt,v\ns,m\n1, 1.5\n2, -\n3, -2500\n",
        'Flow,\n"t","v"\n"1","1,5"\n"2","#N/A"\n"3","-2500"\n',
        "t v\r1 0.15D+01\r2 nan\r3 -2.5d3\r",
        "sep=;\nt;v;\n1;1,5 €;\n2;;\n3;(2 500,00 €);\n",
        "```csv\nt,v\n1,1.5\n2,\n3,2500-\n```\n",
        "| t | v |\n|---|--:|\n| 1 | 1.5 |\n| 2 | |\n| 3 | -2500 |\n",
        "Station,North\nInterval,5\nt,v\n1,1.5\n2,\n3,-2500\nSource: the agency\n",
        "Station,North\n\nt,v\n\n1,1.5\n2,\n3,-2500\n",
        "Where,What\nt,v\n1,1.5\n2,\n3,-2500\n",
        "site\tt\tv\nPit 1\t1\t1.5\nPit 2\t2\tNA\nPit 3\t3\t-2500\n",
        '"a, b", "t", "v"\n"c, d", 1, 1.5\n5" pipe, 2,\n"Big" weir, 3, -2500\n',
        'T,V\n1,1.5\n2\n3,"-2,500.0"\n',
    ],
)
def test_common_dialects_parse_to_same_values(text):
    table = parse_text(text)
    assert_array_equal(table.parse_measurements(table.find_column("--x", "t")), [1, 2, 3])
    assert_array_equal(
        table.parse_measurements(table.find_column("--y", "v")), [1.5, np.nan, -2500]
    )


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.tuples(*[st.floats(-1e9, 1e9, width=32)] * 2), min_size=2, max_size=6),
    st.sampled_from([",.", ";,", ";.", "\t,", "\t.", " .", " ,"]),
    st.sampled_from(["", "Größe{}y\n", "A title\n\nx{}y\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_random_numbers_round_trip(rows, separators, header, encoding):
    body = "".join(
        separators[0].join(f"{v:.9e}".replace(".", separators[1]) for v in row) + "\n"
        for row in rows
    )
    table = parse_text(header.format(separators[0]) + body, encoding)
    assert_array_equal(
        np.float32([table.parse_measurements(0), table.parse_measurements(1)]).T, np.float32(rows)
    )


@pytest.mark.parametrize(
    "days",
    [
        ("2024-02-01", "2024-02-13 00:00"),
        ("2024/02/01", "2024/02/13"),
        ("2024-02-01T01:00+01:00", "2024-02-13T00:00Z"),
        ("01/02/2024", "13/02/2024"),
        ("2/1/2024", "2/13/2024"),
        ("01.02.2024", "13.02.2024"),
        ("1 Feb 2024", "13 Feb 2024"),
        ("01-FEB-24", "13-FEB-24"),
        ("2/1/24", "2/13/24"),
        ("01.02.24", "13.02.24"),
        ("20240201", "20240213"),
        ("20240201T000000Z", "20240213T000000Z"),
        ("202402010000", "202402130000"),
        ("2024-02-01 12:00 AM", "2024-02-12 24:00"),
        ("2024-01-31 7:00:00 p.m. -0500", "2024-02-13 05:30:00.000+05:30"),
        ('"Thursday, February 1st, 2024"', "Tue Feb 13 00:00:00 2024"),
        ('"February 1, 2024"', '"February 13, 2024"'),
    ],
)
def test_common_date_formats_parse_to_same_dates(days):
    table = parse_text("day,v\n{},1.5\n{},2.5\n".format(*days))
    assert_array_equal(
        select_columns(table, (), (), None).x, np.array(["2024-02-01", "2024-02-13"], "M8[D]")
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("d,v\n01/02/2024,1\n02/02/2024,2\n", "--date-format"),
        ("3,5\n1,25\n3,75\n", "--separator"),
        ("t\tv\n1\t1,234\n2\t2,500\n", "--decimal"),
        ("t;v\n1;987\n2;1.234\n", "line 3, .* --decimal"),
        ("t,v\n1,oops\n2,2\n3,3\n4,4\n", "in.csv, line 2, column 'v': 'oops'"),
        ("t,v\n1,1\n2,2,9\n3,3\n4,4\n", "in.csv, line 3: found 3 cells"),
        ("oops 1.5 1.5\n2 2.5 2.5\n3 3.5 3.5\n", "in.csv, line 1, column '1': 'oops'"),
        ('t,v,note\n1,1,a\n2,2,"approx\n3,3,b\n4,4,"c"\n', "in.csv, line 3: unclosed quote"),
        ("t u v\n1 1 1\n2 2\n3 3 3\n", "in.csv, line 3: found 2 cells"),
        ("a,b\n5,1.5,2\n9,2.5,3\n7,1.5,4\n", "2 names for 3 columns"),
        ("t,v\n1,1\n2,MM\n3,3\n4,4\n", "'MM' .* --missing"),
        ("d,v\n13/01/24,1\n14/01/24,2\n", "--date-format"),
        ("d,v\n2024-02-28,1\n2024-02-30,2\n", "in.csv, line 3, column 'd': '2024-02-30'"),
        ("Datum;u;v\n1. März 2024;1;2\n2. März 2024;2;3\n", "--date-format"),
        ("time,v\n08:00,1\n17:00,2\n08:30,3\n17:30,4\n", "decrease at '08:30'"),
        (",a,b\n1990,1.5,2\n1991,2.5,3\n", "no name.* --x"),
        ("".join(f"2019 8 {k} 1.5\n" for k in range(1, 9)), "distinguish the rows.* --x"),
        (
            "".join(f"{2000 + k // 12} {1 + k % 12} 1.5\n" for k in range(36)),
            "distinguish the rows.* --x",
        ),
        ("just some words\n", "no numeric column"),
        ("", "no numeric column"),
        ("\0\1\2\3" * 9, "not text"),
    ],
)
def test_ambiguous_or_malformed_table_raises_specific_error(text, message):
    with pytest.raises(ValueError, match=message):
        parse_xy(text)


def test_first_row_with_empty_cell_is_not_a_header():
    table = parse_text("\t1.5\t7.5\t\n2\t2.5\t8.5\t\n3\t3.5\t9.5\t\n")
    assert_array_equal(table.parse_measurements(1), [1.5, 2.5, 3.5])
    table = parse_text("day,v\n2024-01-01,\n2024-01-02,5\n2024-01-03,6\n")
    assert_array_equal(table.parse_measurements(table.find_column("--y", "v")), [np.nan, 5, 6])


def test_input_columns_are_written_unchanged():
    rows = [
        ["id", "note", "v"],
        ["A7", 'say "hi", twice', "1.50"],
        ["B1", "NA", "2"],
        ["# 3", "é\nx", "3"],
    ]
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    result = encode_table(parse_text(text.getvalue()), new=[0, 1, 2]).decode()
    assert [row[:3] for row in csv.reader(io.StringIO(result))] == rows


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.lists(st.text('a1 ,;|\t"\r\né', max_size=4), min_size=1, max_size=3), max_size=4),
    st.sampled_from(["comma", "semicolon", "tab", "bar"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_tokenization_matches_csv_module(cells, separator, quoting, end):
    file = io.StringIO(newline="")
    dialect = {"delimiter": SEPARATORS[separator], "quoting": quoting, "lineterminator": end}
    cells = [[cell.replace("\r", end) for cell in row] for row in cells]
    csv.writer(file, **dialect).writerows(cells)
    rows = TokenizedText(text := file.getvalue(), separator)
    assert [
        rows.get_row(k) for k in range(len(cells))
    ] == cells and not rows.has_unclosed_quote.any()
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=SEPARATORS[separator])
    assert rows.line_numbers.tolist() == [1] + [reader.line_num + 1 for _ in reader]
    assert "".join(rows.tokens) == text + "\n"


T = np.arange(12) ** 2 / 2
LEVEL = np.round(130 + 9 * np.sin(np.arange(12)), 2)
FRAME = pd.DataFrame({"t": T, "level": LEVEL})


def format_table(header, pattern, *footer):
    """Return a table: `header`, one `pattern` row per value of T and LEVEL, then `footer`."""
    rows = [pattern.format(k=k, t=t, v=v) for k, (t, v) in enumerate(zip(T, LEVEL, strict=True), 1)]
    return "\n".join([header, *rows, *footer])


def format_with_astropy(kind):
    file = io.StringIO()
    Table.from_pandas(FRAME, units={"t": "s"}).write(file, format=f"ascii.{kind}")
    return file.getvalue()


LAYOUTS = {
    "R's write.table": format_table('"t" "level"', '"{k}" {t} {v}'),
    "R's, unquoted": format_table("t\tlevel", "{k}\t{t}\t{v}"),
    "R's, with words": format_table("t level", "run{k} {t} {v}"),
    "R's write.csv": format_table('"","t","level"', '"{k}",{t},{v}'),
    "pandas' index": FRAME.to_csv(),
    "pandas' index with gaps": FRAME.set_axis(3 * np.arange(12)).to_csv(),
    "pandas' index, saved twice": pd.read_csv(io.StringIO(FRAME.to_csv())).to_csv(index=False),
    "pandas' index of positions": FRAME.set_index("t").rename_axis(None).to_csv(),
    "pandas' to_string": FRAME.to_string(),
    "pandas' index, named below": format_table(",level\nt,", "{t},{v}"),
    "a closing remark": format_table("t level", "{t} {v}", "End of the file"),
    "a last row like a summary": format_table("who,t,level", "p{k},{t},{v}").replace("p12", "Max"),
    "groups above": format_table("Details,Values,\nt,level,site", "{t},{v},A"),
    "repeated groups above": format_table("A,A,B\nt,level,site", "{t},{v},A"),
    "an unnamed note": format_table("t,level", "{t},{v},ok"),
    "a total": format_table("run,t,level", "r{k},{t},{v}", "Total,817.5,37238", "Max,1,2"),
    "a total for t": format_table("t,level", "{t},{v}", "", "TOTAL:,5", "Mean,2"),
    "a total in Finnish": format_table(
        "run,t,level", "r{k},{t},{v}", f"Yht.,{T.sum()},{LEVEL.sum():.0f}"
    ),
    "a total with no label": format_table("t,level", "{t},{v}", f",{LEVEL.sum():.2f}"),
    "a subtotal": format_table("run,t,level", "r{k},{t},{v}").replace("r7", "Subtotal,9,9\nr7"),
    "a label like a summary": format_table("kind,t,level", "mean,{t},{v}"),
    **{kind: format_with_astropy(kind) for kind in ("ipac", "ecsv", "fixed_width", "rst", "rdb")},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_common_layouts_give_same_x_and_y(layout):
    x, y_by_name = parse_xy(LAYOUTS[layout])
    assert_array_equal(x, T)
    assert list(y_by_name) == ["level"]
    assert_array_equal(y_by_name["level"], LEVEL)


def test_skipped_lines_are_reported():
    assert (
        parse_text(LAYOUTS["a total"]).notes[1].startswith("skipped line 14 (Total, 817.5, 37238)")
    )
    assert parse_text(LAYOUTS["groups above"]).notes[1] == "skipped line 1 (Details, Values)"


TIMES = pd.date_range("2023-12-31 19:00", periods=12, freq="50min")


@pytest.mark.parametrize(
    ("header", "time_format", "options"),
    [
        ("date,time,v", "%Y-%m-%d,%H:%M,", {}),
        ("date,time,v", "%Y-%m-%d,%H:%M,", {"x_keys": ["date"]}),
        ("date,time,v", "%Y-%m-%d,%H:%M,", {"x_keys": ["time", "date"]}),
        ("date,time,v", "%d/%m/%y,%H:%M,", {"date_format": "%d/%m/%y"}),
        ("date,time,v", "%d/%m/%y,%H:%M,", {"date_format": "%d/%m/%y %H:%M"}),
        ("date time v", "%Y-%m-%d %H:%M:%S ", {}),
        ("time v", "%Y-%m-%d %H:%M:%S ", {}),
        ("time v", "%m/%d/%Y %I:%M %p ", {}),
        ("", "%Y-%m-%d %H:%M:%S,", {}),
        ("time,v", "%Y-%m-%d %I:%M %p,", {}),
        ("Uhrzeit;Ort;Datum;v", "%H:%M;A;%d.%m.%Y;", {}),
        ("date,time,v", "%Y-%m-%d 00:00:00,%I:%M:%S %p,", {}),
        ("date,time,v", "%Y%m%d,%H:%M,", {}),
        ("date,hour,minute,v", "%Y-%m-%d,%H,%M,", {}),
        ("#YY MM DD hh mm v\n#yr mo dy hr mn m", "%Y %m %d %H %M ", {}),
        ("Day,Month,Year,Time,v", "%d,%b,%y,%H:%M,", {}),
        ("", "%Y %j %H%M ", {"x_keys": "123", "date_format": "%Y %j %H%M"}),
    ],
)
def test_timestamp_in_several_columns_is_joined(header, time_format, options):
    rows = [f"{time:{time_format}}{v}" for time, v in zip(TIMES, LEVEL, strict=True)]
    x, y_by_name = parse_xy("\n".join([header, *rows]), **options)
    assert_array_equal(x, TIMES.to_numpy())
    assert_array_equal(list(y_by_name.values()), [LEVEL])


@pytest.mark.parametrize(
    "rows",
    [
        "d,v\n2023-10,1\n2024-01,2",
        "d,v\nOct 2023,1\nJanuary 2024,2",
        "d,v\n2023Q4,1\n2024Q1,2",
        "d,v\n202310,1\n202401,2",
        "year,month,v\n2023,10,1\n2024,1,2",
    ],
)
def test_months_parse_as_their_first_day(rows):
    assert_array_equal(parse_xy(rows)[0], np.array(["2023-10", "2024-01"], "M8[M]"))


def test_pandas_integer_column_names_are_a_header():
    for index in (True, False):
        x, y_by_name = parse_xy(FRAME.set_axis([0, 1], axis=1).to_csv(index=index))
        assert_array_equal([x, y_by_name["1"]], [T, LEVEL])


def test_column_that_is_blank_in_sample_is_numeric():
    _, y_by_name = parse_xy(
        "t,v\n" + "".join(f"{k},{k if k > 400 else 'NA'}\n" for k in range(500))
    )
    assert_array_equal(y_by_name["v"][400:402], [np.nan, 401])


def test_clock_times_unwrap_at_midnight():
    x, _ = parse_xy("time,v\n12:00:04,1\n23:59:58.5,2\n,3\n0:00:07,4\n")
    assert_array_equal((x - x[0]) / np.timedelta64(1, "s"), [0, 43194.5, np.nan, 43203])


def test_time_like_measurements_are_not_parsed_as_timestamps():
    assert_array_equal(parse_xy("year,mm\n2001,812\n2002,790\n")[0], [2001, 2002])
    assert_array_equal(parse_xy("t,hz\n1,20000105\n2,20000107\n")[1]["hz"], [20000105, 20000107])
    assert_array_equal(parse_xy("site,t,v\nMarker 1,5,1\nMarker 2,6,1\n")[0], [5, 6])
    assert list(parse_xy("date,h,q\n2024-01-01,12,1\n2024-01-02,13,1\n")[1]) == ["h", "q"]
    assert parse_xy("year,month,v\n2023,10,1\n2024,1,2", ["month", "year"])[0].shape == (2, 2)
    assert_array_equal(parse_xy("km,pace,pulse\n1,5:30,120\n2,5:10,130\n")[0], [1, 2])


def test_missing_option_applies_to_y_but_not_to_x():
    x, y_by_name = parse_xy(
        "t;v\n98;MM\n99;99,00\n100;mm\n101;-9,5\n102;1\n", missing=["MM", "99", "-9,5"]
    )
    assert_array_equal(x, np.arange(98, 103))
    assert_array_equal(y_by_name["v"], [np.nan] * 4 + [1])


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("Время", "cp1251"), ("Čas", "cp1250"), ("時間", "shift_jis"), ("Größe", "mac_roman")],
)
def test_explicit_and_detected_encodings_round_trip(name, encoding):
    text = f"{name},v\n1,2\n2,3\n"
    assert parse_text(text, encoding, encoding=encoding).names == [name, "v"]
    assert encode_table(parse_text(text, encoding, encoding=encoding)).decode(encoding) == text
    assert encode_table(detected := parse_text(text, encoding)).decode(encoding) == text
    assert "--encoding" in detected.notes[-1]
    for invalid_encoding in ("utf-8", "klingon"):
        with pytest.raises(ValueError, match="--encoding"):
            parse_text(text, encoding, encoding=invalid_encoding)


@pytest.mark.parametrize(
    "encoding",
    ["utf-8-sig", *(pytest.param(e, marks=SLOW) for e in ("utf-8", "utf-16", "cp1252"))],
)
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("t;°C\n0,5;\n1;-2,5\n", "t;°C;new\n0,5;;0,25\n1;-2,5;\n"),
        ("t\t°C\n0.5\t1\n1\t2\n", "t\t°C\tnew\n0.5\t1\t0.25\n1\t2\t\n"),
        ("t  °C\n0.5  1\n1  2\n", "t °C new\n0.5 1 0.25\n1 2 nan\n"),
        ('t,°C\n"0,5",1\n1,2\n', 't,°C,new\n"0,5",1,"0,25"\n1,2,\n'),
        ("d;°C\n1.1.2024;1\n2.1.2024;2\n", "d;°C;new\n1.1.2024;1;0,25\n2.1.2024;2;\n"),
    ],
)
def test_output_uses_dialect_of_input(text, expected, encoding):
    result = encode_table(parse_text(text, encoding), new=[0.25, np.nan])
    assert result in [e.encode(encoding) for e in (expected, expected.replace(",\n", ',""\n'))]


def test_formulas_are_escaped_and_signed_numbers_are_not():
    notes = ["=2+2", "+A1", "-1+1", "@SUM(1,2)", " =1", "\t=1", "-", "-1.5e-3", "+5", "a=b"]
    file = io.StringIO()
    csv.writer(file).writerows([["t", "=1+1", "note"], *([k, -k, n] for k, n in enumerate(notes))])
    table = parse_text(file.getvalue())
    for result in (
        encode_table(table, **{"=1+1_smooth": [-1.0] * 10}),
        encode_with_replacements(table, {}),
    ):
        header, *rows = csv.reader(io.StringIO(result.decode()))
        assert all(name.startswith("'=1+1") for name in header[1::2])
        assert [row[2] for row in rows] == ["'" + note for note in notes[:6]] + notes[6:]
        assert [row[1] for row in rows] == [str(-k) for k in range(10)]


@pytest.mark.parametrize("layout", [pytest.param(k, marks=[SLOW] * (k[0] != "R")) for k in LAYOUTS])
def test_only_replaced_cells_change(layout):
    text = LAYOUTS[layout].replace("\n", "\r\n")
    table = parse_text(text, "utf-8-sig")
    assert encode_with_replacements(table, {}) == text.encode("utf-8-sig")
    replacements = {table.find_column("--y", "level"): (np.array([7]), np.array([100.126]))}
    assert encode_with_replacements(table, replacements).decode("utf-8-sig") == text.replace(
        str(LEVEL[7]), "100.13"
    )


def test_gzipped_text_and_fits_tables_are_read():
    file = io.BytesIO()
    Table.from_pandas(FRAME).write(file, format="fits")
    for data in map(gzip.compress, (file.getvalue(), FRAME.to_csv(index=False).encode())):
        assert_array_equal(read_table(data, "in.gz").parse_measurements(1), LEVEL)
        with pytest.raises(ValueError, match="cannot decompress"):
            read_table(data[:-20], "in.gz")
