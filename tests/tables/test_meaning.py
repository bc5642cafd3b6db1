"""A value keeps its meaning, in the table that is fitted and in later ones."""

from datetime import date, timedelta

import numpy as np
import pandas as pd
import pytest

from dubiety import DubietyError
from dubiety.runtime import storage
from dubiety.runtime.migrations import MIGRATIONS, Node
from dubiety.tables import TableWarning, as_table, read_table
from dubiety.tables.columns import Category, Number
from dubiety.tables.encode import Encoder

pytestmark = pytest.mark.filterwarnings("ignore::dubiety.tables.TableWarning")
RNG = np.random.default_rng(0)


def column(cells, name="a", **options):
    return as_table(pd.DataFrame({name: cells}), **options)


def read(cells, trained=None, **options):
    """The cells' values, for a model of the `trained` cells or of themselves."""
    frame = column(cells, **options)
    return Encoder.of(frame if trained is None else column(trained)).values(frame)["a"]


def days(*dates):
    return [(date.fromisoformat(day) - date(1970, 1, 1)).days for day in dates]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["$950K", "$1.2M", "$700", "($2bn)"], [950e3, 1.2e6, 700, -2e9]),
        (["950", "1.2k", "3.5m", "2B"], [950, 1200, 3.5e6, 2e9]),
        (["1,5 M€", "300 k€", "12 €"], [1.5e6, 3e5, 12]),
        (["£1.5 million", "£2 billion"], [1.5e6, 2e9]),
        (["$90K/year", "$110000 per year"], [9e4, 11e4]),
        (["273 K", "300 K"], [273, 300]),
        (["100m", "400m"], [100, 400]),
        (["0 days 06:00:00", "2 days 12:00:00", "-1 days +18:00:00"], [0.25, 2.5, -0.25]),
        (["36:00:00", "6:00:00"], [1.5, 0.25]),
        (["1h 30m", "45 min", "P1DT12H"], [1.5 / 24, 0.75 / 24, 1.5]),
        (["54:00", "1:12:00"], [0.9 / 24, 1.2 / 24]),
        (["2020Q1", "2020-Q3", "Q4 2021"], days("2020-01-01", "2020-07-01", "2021-10-01")),
        (["2020M02", "2020-W02", "03/2021"], days("2020-02-01", "2020-01-06", "2021-03-01")),
        (pd.period_range("2020-11", periods=2, freq="M"), days("2020-11-01", "2020-12-01")),
        (["Dec-99", "Jan-20"], days("1999-12-01", "2020-01-01")),
        (["1/31/55", "6/30/10"], days("1955-01-31", "2010-06-30")),
        ([f"1/31/{y}" for y in range(30, 70)], days(*(f"19{y}-01-31" for y in range(30, 70)))),
        ([f"1/31/{y}" for y in range(20, 46)], days(*(f"20{y}-01-31" for y in range(20, 46)))),
    ],
    ids=lambda value: str(value[0]),
)
def test_values_as_people_write_them(cells, expected):
    np.testing.assert_allclose(read(cells), expected)


@pytest.mark.parametrize(
    ("own", "other", "message"),
    [
        ("${}/hr", "$900/week", r"numbers in \$/hr"),
        ("${}", "5%", r"numbers in \$"),
        ("{}A", "3K", "numbers in A"),
        ("{}%", "0.25", "could be 25% or 0.25%.*percent="),
    ],
)
def test_another_unit_is_refused(own, other, message):
    cells = [own.format(i) for i in range(2, 40)]
    for given, trained in (([*cells, other], None), ([other], cells)):
        with pytest.raises(DubietyError, match=message):
            read(given, trained)


def test_serial_numbers_are_dates_under_a_dates_name():
    frame = pd.DataFrame({"Order Date": [45292, 45322.5], "paid to date": [45292, 45322.5]})
    found = Encoder.of(frame).values(frame)
    assert found["Order Date"].tolist() == [*days("2024-01-01"), days("2024-01-31")[0] + 0.5]
    assert found["paid to date"].tolist() == [45292, 45322.5]


def test_bare_numbers_among_percentages():
    trained = ["5%", "40%"]
    assert read([12, 0], trained).tolist() == [12, 0]
    assert read([0.25], trained, percent="fraction").tolist() == [25]
    assert read([0.25], trained, percent="points").tolist() == [0.25]


def test_a_later_cell_is_read_as_the_models_own_were_whatever_is_beside_it():
    commas = ["1,5", "2.000,25"]
    assert read(["1.250", "5,125"], commas).tolist() == [1250, 5.125]
    assert read(["2.5", "7"], commas).tolist() == [2.5, 7]
    with pytest.raises(DubietyError, match="two ways"):
        read(["1.250", "2.5"], commas)
    with pytest.raises(DubietyError, match="is huge"):
        read(["5,125"], ["1.5", "9.25"])
    assert read(["1/31/35"], ["1931-05-01", "1960-01-01"]).tolist() == days("1935-01-31")
    assert read(["1/31/55"], ["2031-05-01", "2060-01-01"]).tolist() == days("2055-01-31")


@pytest.mark.parametrize(
    "cells",
    [
        pd.Categorical(["1", "01", "NA", "null", None]),
        pd.Categorical(["abc", "ABC", "1.0", "1"]),
        pd.Series(["1", "01", "2", "02"]),
        pd.Series(["11", "12", "12B", "14"]),
        pd.Series(["NA", "EU", None]),
        pd.Categorical(np.array([0.1, 0.2], np.float32)),
    ],
    ids=lambda cells: str(list(cells)),
)
def test_distinct_labels_stay_distinct(cells):
    places = read(cells.take(np.tile(np.arange(len(cells)), 5)))
    assert sorted(places[: len(cells)]) == list(range(len(cells)))


def test_a_label_survives_other_programs():
    assert read(np.float32([0.2, 0.1]), pd.Categorical([0.1, 0.2] * 5)).tolist() == [1, 0]
    assert read([0.2, 0.1], pd.Categorical(np.float32([0.1, 0.2] * 5))).tolist() == [1, 0]
    assert read([60.0, 20.0, None], ["020", "060", "NA"] * 9).tolist() == [2, 1, 0]


@pytest.mark.parametrize(
    ("name", "cells", "reading"),
    [
        ("NO", RNG.integers(1, 200, 90), Number),
        ("ID (mm)", RNG.integers(1, 200, 90), Number),
        ("pipe_id_mm", RNG.integers(1, 200, 90), Number),
        ("order", RNG.integers(1, 99, 90), Number),
        ("lines of code", RNG.integers(1, 9, 90), Number),
        ("month", [f"{i % 12 + 1:02}" for i in range(90)], Number),
        ("No.", np.arange(90), None),
        ("userId", RNG.integers(1, 10**6, 90), None),
        ("zip", RNG.integers(10**4, 10**5, 90), None),
        ("Postal Code", RNG.choice([10115, 80331, np.nan], 90), Category),
        ("store_id", RNG.integers(1, 20, 90), Category),
        ("area", RNG.choice(["02134", "90210", "10001"], 90), Category),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_quantities_labels_and_ids(name, cells, reading):
    found = Encoder.of(column(cells, name)).columns
    assert [type(c) for c in found] == ([reading] if reading else [])
    assert type(Encoder.of(column(cells, name, number=[name])).columns[0]) is Number


@pytest.mark.parametrize(
    "codes", [[-99.99], [-9999], [9999], [-200], [998, 999], [-999, 9999], [1e30]]
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_repeated_code_is_a_missing_value_unless_kept(codes, dtype):
    cells = np.array([*np.linspace(20, 80, 50), *codes * 4], dtype)
    with pytest.warns(TableWarning, match="as a missing value in 'a'.*--keep"):
        assert np.isnan(read(cells)).tolist() == [False] * 50 + [True] * 4 * len(codes)
    assert np.isnan(read(codes, cells)).all()
    assert not np.isnan(read(cells, keep=codes)).any()


@pytest.mark.parametrize(
    "cells",
    [
        [*range(-100, 101, 10)] * 4,
        [*range(99), *[99] * 9],
        [*range(1900, 2020), *[0] * 9],
        [*range(20, 80), -999],
        [1, 10, 100, 1000, 10_000, 100_000] * 5,
    ],
)
def test_ordinary_extremes_are_values(cells):
    assert not np.isnan(read(cells)).any()


def test_a_constant_is_announced_and_its_change_is_unusual():
    frame = pd.DataFrame({"x": range(9), "bar": 1.5, "on": True, "site": "Hull", "note": None})
    with pytest.warns(TableWarning) as caught:
        encoder = Encoder.of(frame)
    assert str(caught[0].message) == "Left out 'bar', 'on', 'site': it is constant."
    later = pd.DataFrame(
        {
            "x": 3,
            "bar": ["1,50", "2", "1.5", "1.5"],
            "on": ["yes", "TRUE", "no", "1"],
            "Site": "HULL",
            "note": ["", "NA", None, "wet"],
        }
    )
    assert encoder.unusual(later).tolist() == [
        "",
        "bar was always 1.5 in training",
        "on was always True in training",
        "note was always empty in training",
    ]
    assert encoder.unusual(later[["x"]]).tolist() == [""] * 4


@pytest.mark.parametrize("kind", ["normal", "gaps", "rare"])
def test_few_ordinary_rows_of_a_wide_table_are_unusual(kind):
    rng = np.random.default_rng(0)
    values, rare = rng.normal(size=(260, 300)), rng.random((260, 300)) < 0.01
    values = {"normal": values, "gaps": np.where(rare, np.nan, values), "rare": 1.0 * rare}[kind]
    values[:, 0] = rng.normal(size=260)
    frame = pd.DataFrame(values).add_prefix("c")
    encoder = Encoder.of(frame[:60])
    encoder.remember(frame[:60])
    assert (encoder.unusual(frame[60:]) != "").mean() < 0.12
    assert all("c0 is outside" in why for why in encoder.unusual(frame[60:70].assign(c0=12.0)))


def test_a_model_of_version_1_reads_as_it_did():
    def migrated(name, /, **fields):
        node = MIGRATIONS[1][name](fields)
        assert isinstance(node, Node)
        return node

    shared = {"centre": 0.0, "spread": 1.0, "gaps": False, "low": 0.0, "high": 1.0, "bend": []}
    shared |= {"wild": False, "cycles": [], "code": -200.0}
    columns = [
        migrated("Number", name="price", kind="number", unit="$", **shared),
        migrated("Number", name="rate", kind="number", unit="%", **shared),
        migrated("Number", name="day", kind="date", unit="", **shared),
        migrated("Category", name="code", levels=["", "1", "1.5"]),
    ]
    spelling = {"missing": [], "usual": {"dates": "dmy"}}
    rest = {"left_out": {}, "origin": {}, "cloud": None, "fingerprint": None}
    node = migrated("Encoder", columns=columns, spelling=spelling, **rest)
    later = {
        "price": ["$950K", "-200"],
        "rate": ["0.5", "7%"],
        "day": ["1/31/55", "2/1/70"],
        "code": ["01", "1.50"],
    }
    found = storage._each_node(node, storage._build).values(pd.DataFrame(later))
    assert {name: values.tolist() for name, values in found.items()} == {
        "price": [950, -200],
        "rate": [0.5, 7],
        "day": days("2055-01-31", "1970-02-01"),
        "code": [1, -1],
    }


@pytest.fixture
def sheet():
    book = pytest.importorskip("openpyxl").Workbook()
    book.active.append(["group", "rate", "took"])
    for i in range(6):
        book.active.append([None, 0.07 * (i + 1), timedelta(hours=9 * i) if i % 2 else f"{9 * i}h"])
        book.active.cell(i + 2, 2).number_format = "0.0%" if i % 2 else "0%"
    book.active["A2"], book.active["A5"] = "north", "south"
    book.active.merge_cells("A2:A4")
    book.active.merge_cells("A5:A7")
    return book.active


def test_a_workbooks_percentages_merged_cells_and_durations(sheet, tmp_path):
    sheet.parent.save(tmp_path / "t.xlsx")
    frame = read_table(tmp_path / "t.xlsx")
    found = Encoder.of(frame).values(frame)
    assert found["group"].tolist() == [0, 0, 0, 1, 1, 1]
    np.testing.assert_allclose(found["rate"], 7 * np.arange(1, 7))
    np.testing.assert_allclose(found["took"], 9 * np.arange(6) / 24)
    np.testing.assert_allclose(read(frame["rate"], [0.1, 0.9]), 0.07 * np.arange(1, 7))


def test_a_cell_far_from_the_table_costs_no_memory(sheet, tmp_path):
    sheet["XFD1048576"] = " "  # the rectangle up to it would take 512 GiB
    sheet.parent.save(tmp_path / "t.xlsx")
    assert read_table(tmp_path / "t.xlsx").shape == (6, 3)
    sheet["XFD1048576"] = "x"
    sheet.parent.save(tmp_path / "t.xlsx")
    with pytest.raises(DubietyError, match="reaches to XFD1048576"):
        read_table(tmp_path / "t.xlsx")
