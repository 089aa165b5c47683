import io
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from jaxlpa import Neighbors, despike, plot, smooth


@pytest.fixture
def table(run_cli, rng):
    level = np.sin(np.arange(200) / 20) + 0.1 * rng.standard_normal(200)
    level[[50, 90]] = 9, np.nan
    days = pd.date_range("2024-01-01", periods=200).strftime("%Y-%m-%d")
    table = pd.DataFrame({"day": days, "site": "A1", "level": level})
    table.to_csv("in.csv", index=False)
    return table


def test_smooth_appends_result_columns_to_input(run_cli, table):
    status, output, errors = run_cli("smooth in.csv --plot plot.png")
    header = "the header is line 1 (day, site, level)"
    assert (status, errors) == (0, f"Read in.csv: {header}; x is day, as times; y is level.\n")
    result = pd.read_csv(io.StringIO(output))
    new_names = [f"level_{name}" for name in ("smooth", "stderr", "bandwidth", "outlier", "status")]
    assert list(result) == [*table, *new_names]
    for line, input_line in zip(
        output.splitlines(), Path("in.csv").read_text().splitlines(), strict=True
    ):
        assert line.startswith(input_line + ",")
    assert_allclose(result.level_smooth, smooth(np.arange(200), table.level).value, atol=1e-3)
    assert result.level_outlier.to_numpy().nonzero()[0].tolist() == [50]
    assert result.level_status[89:91].tolist() == ["ok", "filled"]
    assert Image.open("plot.png").width == 1000


def test_smooth_options_and_evaluation_points_are_forwarded_to_python_api(run_cli, table):
    Path("at.txt").write_text("2024-02-01\n2025-01-01\n")
    assert run_cli("smooth in.csv --x DAY --y 3 --at at.txt --neighbors 20 --out out.csv")[0] == 0
    result = pd.read_csv("out.csv")
    expected = smooth(np.arange(200), table.level, [31], bandwidth=Neighbors(20)).value
    assert_allclose(result.level_smooth[:1], expected, atol=1e-3)
    assert "extrapolated" in result.level_status[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--y depth", "pass one of day, site, level"),
        ("--y site", "in.csv, line 2, column 'site': 'A1'"),
        ("--bandwidth 7", "such as 7D"),
        ("--bandwidth 7D --neighbors 9", "Pass only one of"),
        ("--degree -1", "degree is -1"),
        ("--kernel gauss", "one of box"),
    ],
)
def test_invalid_arguments_print_one_error_line_and_modify_no_file(
    run_cli, table, arguments, message
):
    status, output, errors = run_cli(f"smooth in.csv --out out.csv {arguments}")
    assert status and not output and errors.count("\n") == 1 and message in errors
    assert os.listdir() == ["in.csv"]


def test_smoothing_plot_shows_fit_and_bandwidth(table):
    x = np.arange(200.0)[::-1]
    fit = smooth(x, table.level)
    top, bottom = plot.smoothing(x, table.level, fit).axes
    assert_allclose(top.lines[-1].get_ydata(), fit.value[::-1])
    assert_allclose(bottom.lines[0].get_ydata(), fit.bandwidth[::-1])
    assert top.get_ylim()[1] < 2  # the spike does not set the range


def test_existing_output_is_replaced_only_with_overwrite(run_cli, table):
    Path("out.csv").write_text("existing")
    status, _, errors = run_cli("smooth in.csv --out out.csv")
    assert status == 1 and "--overwrite" in errors and Path("out.csv").read_text() == "existing"
    assert run_cli("smooth in.csv --out in.csv --overwrite")[0] == 1
    assert run_cli("smooth in.csv --out out.csv --overwrite")[0] == 0
    assert len(pd.read_csv("out.csv")) == 200 and sorted(os.listdir()) == ["in.csv", "out.csv"]


def test_smooth_handles_date_fields_and_missing_markers_and_preserves_dialect(run_cli, table):
    days = pd.to_datetime(table.day).dt
    log = pd.DataFrame({"YY": days.year, "MM": days.month, "DD": days.day, "Высота": table.level})
    dialect = {"sep": ";", "decimal": ",", "encoding": "cp1251"}
    log.fillna(99).to_csv("log.csv.gz", index=False, **dialect)
    options = "--missing 99 --encoding cp1251"
    status, _, errors = run_cli(f"smooth log.csv.gz {options} --out out.csv.gz")
    assert status == 0 and "x is YY + MM + DD, as times; y is Высота." in errors
    result, expected = (
        pd.read_csv("out.csv.gz", **dialect),
        smooth(np.arange(200), table.level).value,
    )
    assert_allclose(result["Высота_smooth"], expected, atol=1e-3)
    assert result["Высота_status"][90] == "filled"


def test_despike_changes_only_outlier_cells(run_cli, table, rng):
    order = rng.permutation(200)
    text = "A title\r\n\r\n" + table.iloc[order].fillna(-999).to_csv(
        index=False, sep=";", decimal=",", float_format="%.3f", lineterminator="\r\n"
    )
    Path("raw.csv").write_bytes(text.encode("utf-8-sig"))
    status, output, errors = run_cli("despike raw.csv clean.csv --missing -999")
    assert status == 0 and "replaced 1 values" in output and "x is day" in errors
    clean, _ = despike(table.level.to_numpy().round(3))
    expected = text.replace(";9,000", f";{clean[50]:.3f}".replace(".", ","))
    assert Path("clean.csv").read_bytes() == expected.encode("utf-8-sig")
    for arguments, remedy in (("new.tif", "is a table"), ("new.csv --gain 2", "--gain is for")):
        status, _, errors = run_cli(f"despike raw.csv {arguments}")
        assert status == 1 and remedy in errors


@pytest.mark.slow
def test_evaluation_points_are_written_in_dialect_of_input(run_cli, table):
    times = pd.date_range("2024-01-01", periods=200, freq="h")
    log = pd.DataFrame({"date": times.date, "time": times.time, "t": np.arange(200) / 2})
    log.assign(level=table.level).to_csv("log.csv", index=False, sep=";", decimal=",")
    Path("times.csv").write_text("2024-01-02 07:00\n")
    Path("numbers.csv").write_text("t,note\n15.5,a\n")
    expected = smooth(np.arange(200), table.level, [31]).value
    for options in ("--at times.csv", "--x t --at numbers.csv"):
        output = run_cli(f"smooth log.csv --y level {options}")[1]
        result = pd.read_csv(io.StringIO(output), sep=";", decimal=",")
        assert_allclose(result.level_smooth, expected, atol=1e-3)
    assert result.t.tolist() == [15.5]


@pytest.mark.slow
def test_regress_ignores_row_names_totals_and_missing_values(run_cli, rng):
    y = np.round(3 + 2 * np.arange(40) + rng.uniform(-0.01, 0.01, 40), 3)
    rows = [f'"{row + 1}" {row} {"MM" if row == 5 else value}' for row, value in enumerate(y)]
    Path("in.txt").write_text("\n".join(['"t" "y"', *rows, '"Total" 780 1680']))
    status, output, errors = run_cli("regress in.txt --y y --missing MM")
    assert status == 0 and "skipped line 42" in errors and "39 of 40 rows" in output
    assert_allclose([float(line.split()[1]) for line in output.splitlines()[1:3]], [3, 2], 0.01)
