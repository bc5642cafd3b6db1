"""A table gives the same inputs however it was saved, or a refusal that names the cause."""

import io
import re
from datetime import date

import numpy as np
import pandas as pd
import pytest

from dubiety import DubietyError
from dubiety.tables import read, read_table, write
from dubiety.tables.encode import Encoder

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "town": RNG.choice(["Zürich", "São Paulo", "Leeds"], 30),
        "sold_on": pd.Timestamp("2023-01-01") + pd.to_timedelta(RNG.integers(0, 600, 30), "D"),
        "change": np.where(np.arange(30) % 9 == 4, np.nan, RNG.normal(0, 30, 30).round(2)),
        "garden": RNG.random(30) < 0.5,
        "price": RNG.uniform(500, 2e6, 30).round(1),
    }
)
CLEAN = TABLE.to_csv(index=False)
HEADER, *ROWS = CLEAN.splitlines()


def saved(frame=TABLE, **options):
    return frame.to_csv(index=False, **options)


def priced(spell, **options):
    return saved(TABLE.assign(price=[spell(f"{v:,}") for v in TABLE["price"]]), **options)


FORMS = {
    "semicolons": saved(sep=";"),
    "tabs": saved(sep="\t"),
    "bars": saved(sep="|"),
    "quoted": saved(quoting=1),
    "windows lines": CLEAN.replace("\n", "\r\n"),
    "old mac lines": CLEAN.replace("\n", "\r"),
    "padded": CLEAN.replace(",", " , "),
    "decimal commas": saved(sep=";", decimal=","),
    "quoted decimal commas": saved(decimal=","),
    "thousands commas": priced(str),
    "thousands points": priced(lambda v: v.translate({44: 46, 46: 44}), sep=";", decimal=","),
    "thousands spaces": priced(lambda v: v.translate({44: 160, 46: 44}), sep=";", decimal=","),
    "currency": priced("${}".format),
    "brackets": re.sub(r",-([\d.]+)", r",(\1)", CLEAN),
    "exponents": saved(float_format="%.10e"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": saved(sep="\t").encode("utf-16"),
    "windows-1252": CLEAN.encode("cp1252"),
    "decomposed accents": CLEAN.replace("ü", "u\u0308"),
    "title": "Sales, by town\n\n" + CLEAN,
    "padded title": "Sales,,,,\nExported,2024-01-01,,,\n,,,,\n" + CLEAN,
    "separator line": "sep=;\n" + saved(sep=";"),
    "group names": "Place,,Figures,,\n" + CLEAN,
    "units": "\n".join([HEADER, ",,%,,EUR", *ROWS]),
    "total": CLEAN + "Total,,12.5,,99999\n",
    "footnote": CLEAN + "\nSource: the land registry\n",
    "empty rows and columns": ("\n".join([HEADER, *ROWS[:3], ",,,,", *ROWS[3:], ""])).replace(
        "\n", ",,\n"
    ),
    "empty first column": "".join(f",{line}\n" for line in CLEAN.splitlines()),
    "NA": saved(na_rep="NA"),
    "question marks": saved(na_rep="?"),
    "spreadsheet errors": saved(na_rep="#DIV/0!"),
    "day first": saved(date_format="%d/%m/%Y"),
    "month first": saved(date_format="%m/%d/%y"),
    "dotted dates": saved(date_format="%d.%m.%Y"),
    "month names": saved(date_format="%b %d, %Y"),
    "short month names": saved(date_format="%d-%b-%y"),
    "time zone": saved(date_format="%Y-%m-%dT02:00:00+02:00"),
    "yes and no": CLEAN.replace("True", "YES").replace("False", "no"),
    "stray names": "\n".join([" TOWN,Sold On , Change,garden,Price ", *ROWS]),
    "stray labels": CLEAN.replace("Leeds", " leeds ", 2),
    "column order": saved(TABLE.iloc[:, ::-1]),
}


@pytest.fixture
def opened(tmp_path):
    def opened(content, name="table.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / name, **options)

    return opened


def assert_same_inputs(frame):
    """Both to fit on, and to predict with a model of the clean table."""
    clean = Encoder.of(TABLE)
    expected = clean.encode(TABLE)
    np.testing.assert_array_equal(clean.encode(frame), expected)
    own = Encoder.of(frame)
    assert own.width == clean.width
    np.testing.assert_array_equal(np.sort(own.encode(frame)), np.sort(expected))


@pytest.mark.parametrize("form", FORMS)
def test_text_as_people_save_it(opened, form):
    assert_same_inputs(opened(FORMS[form]))


def test_workbooks_and_parquet(opened):
    pytest.importorskip("openpyxl")
    book = io.BytesIO()
    with pd.ExcelWriter(book) as writer:
        pd.DataFrame(["Read me"]).to_excel(writer, sheet_name="notes", index=False, header=False)
        TABLE.to_excel(writer, sheet_name="sales", index=False, startrow=3, startcol=2, na_rep="NA")
        writer.sheets["sales"]["A1"] = "Sales"
    assert_same_inputs(opened(book.getvalue(), "table.XLSX"))
    assert_same_inputs(opened(TABLE.set_axis(RNG.permutation(30)).to_parquet(), "table.parquet"))
    with pd.ExcelWriter(book, mode="a", engine="openpyxl") as writer:
        TABLE[:5].to_excel(writer, sheet_name="more", index=False)
    with pytest.raises(DubietyError, match="--sheet"):
        opened(book.getvalue(), "table.xlsx")
    assert len(opened(book.getvalue(), "table.xlsx", sheet="More")) == 5


def test_no_header_and_runs_of_spaces(opened):
    lines = [
        f' {10 + i}.0   {i % 3}  {"?" if i == 2 else 3500 + i}.\t"car {i} gt"' for i in range(9)
    ]
    frame = opened("\n".join(lines).replace("?.", "?"), "cars.data")
    assert list(frame) == ["column1", "column2", "column3", "column4"]
    assert frame.iloc[2].tolist() == ["12.0", "2", "?", "car 2 gt"]
    assert_same_inputs(opened("\n".join(ROWS), names=[list(TABLE)]))


def values(frame, learned=None):
    return next(iter((learned or Encoder.of(frame)).values(frame).values())).tolist()


def day(*parts):
    return (date(*parts) - date(1970, 1, 1)).days


@pytest.mark.parametrize(
    ("content", "message", "options", "expected"),
    [
        ("a;b\n1.234;1\n2.500;2\n", "--decimal", {"decimal": ","}, [1234, 2500]),
        ("a\tb\n1,234\t1\n2,500\t2\n", "--decimal", {"decimal": ","}, [1.234, 2.5]),
        (
            "a,b\n01/02/2024,1\n03/02/2024,2\n",
            "--dates dmy or --dates mdy",
            {"dates": "dmy"},
            [day(2024, 2, 1), day(2024, 2, 3)],
        ),
        ("x,y\nkg,m\n1,2\n3,4\n", "--header 1 or --header 2", {"header": 1}, [1, 3]),
        (
            "a,b\n1,1\n2,1\n3,1\nlost,2\n",
            "row 4 has 'lost'.*--missing",
            {"missing": ["lost"]},
            [1, 2, 3, np.nan],
        ),
    ],
)
def test_an_ambiguity_names_the_option_that_settles_it(opened, content, message, options, expected):
    with pytest.raises(DubietyError, match=message):
        values(opened(content))
    np.testing.assert_array_equal(values(opened(content, **options)), expected)


def test_other_columns_and_the_training_table_settle_an_ambiguity(opened):
    assert values(opened("a;b\n1.234;0,5\n2.500;2\n")) == [1234, 2500]
    assert values(opened("a,b\n1.234,1\n2.500,2\n")) == [1.234, 2.5]
    trained = Encoder.of(opened("a,b\n13/02/2024,1\n14/02/2024,2\n"))
    assert values(opened("a,b\n01/02/2024,1\n"), trained) == [day(2024, 2, 1)]
    assert values(opened("a,b\n02/01/2024,1\n02/20/2024,1\n"), trained)[0] == day(2024, 2, 1)


def test_a_missing_code_is_pointed_out_and_then_remembered(opened):
    content = "a;b\n" + "".join(f"{'-200,0' if i % 4 == 0 else f'{i},5'};{i}\n" for i in range(20))
    assert "--missing -200" in Encoder.of(opened(content)).describe()["a"]
    trained = Encoder.of(opened(content, missing=[-200]))
    np.testing.assert_array_equal(
        values(pd.DataFrame({"a": [-200, 3], "b": 1}), trained), [np.nan, 3]
    )


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("", "t.csv", "no rows"),
        (CLEAN + "Leeds,2023-01-01,1,5,True,7\n", "t.csv", "Line 32 .* outside"),
        (CLEAN + '"Leeds,2023-01-01,1,True,7\n' + ROWS[0], "t.csv", "quotation mark"),
        (CLEAN + "Leeds,2023-02-30,1,True,7\n", "t.csv", "'sold_on' should hold dates"),
        (priced("{} kg".format) + "Leeds,2023-01-01,1,True,7 g\n", "t.csv", "numbers in kg"),
        (CLEAN, "t.xlsx", "as a workbook"),
        (CLEAN, "t.parquet", "as Parquet"),
        (bytes(range(256)) * 9, "t.csv", "not a text file"),
        ("a," * 20_000 + "b\n" + "1," * 20_000 + "2\n", "t.csv", "20,001 columns; the limit"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusals(opened, content, name, message):
    with pytest.raises(DubietyError, match=message):
        Encoder.of(opened(content, name))


def test_batches_lose_no_row(opened, monkeypatch):
    monkeypatch.setattr(read, "_BATCH_CELLS", 20)
    assert_same_inputs(opened(FORMS["total"]))


def test_text_that_would_run_as_a_formula_is_written_as_text():
    cells = ["=1+1", "@SUM(A1)", " +cmd", "-2+3", "\t=1", "a;=1", 'a "b"', "-1,5", "-", "+44 20"]
    file = io.BytesIO()
    write.write([pd.DataFrame({"=name": cells, "x": -1.5})], file, "csv")
    back = pd.read_csv(io.BytesIO(file.getvalue()))
    assert back["'=name"].tolist() == ["'" + cell for cell in cells[:5]] + cells[5:]
    assert b'"a;=1",-1.5\n' in file.getvalue()
