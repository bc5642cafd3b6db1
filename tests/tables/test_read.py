"""A table gives the same inputs however it was saved, or a refusal that names the cause."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
from datetime import date

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from dubiety import DubietyError
from dubiety.tables import read, read_table, write
from dubiety.tables.encode import Encoder

pytestmark = pytest.mark.filterwarnings("ignore::dubiety.tables.TableWarning")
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
    "no units": "\n".join([HEADER, ",-,-,,-", *ROWS]),
    "total": CLEAN + "Total,,12.5,,99999\n",
    "footnote": CLEAN + "\nSource: the land registry\n",
    "footnotes": CLEAN + "_____\nSource: a registry, 2024\n1) Prices are provisional\nRevised\n",
    "padded footnotes": CLEAN + ",,,,\nAll figures are provisional,,,,\n* see the annex,,,,\n",
    "total and mean": CLEAN + f"Total,,,,{TABLE.price.sum()}\nMean,,,,{TABLE.price.mean():.0f}\n",
    "long preamble": "".join(
        f"Remark {i} on the survey{'' if i % 9 else '; see above'}\n" for i in range(300)
    )
    + CLEAN,
    "prose": "The file is free to use, to copy, to change, and to sell, with no warranty.\n" * 3
    + CLEAN
    + "Prices are rounded, and may not add up\n",
    "long metadata": "".join(f"key {i},value {i}\n" for i in range(60)) + "\n" + CLEAN,
    "comments": "# made by hand, on a Monday, in the rain, alone, twice\n" * 50 + "#\n" + CLEAN,
    "thousands and millions": saved(
        TABLE.assign(
            price=[f"${v / 1e6:.7f}M" if v > 1e6 else f"${v / 1e3:.4f}K" for v in TABLE.price]
        )
    ),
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
    "stray labels": CLEAN.replace("Leeds", " leeds ", 2).replace("Paulo", "Paulo.", 1),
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
    assert values(opened("a,b\n02/20/2024,1\n"), trained) == [day(2024, 2, 20)]
    mixed = "a,b\n02/01/2024,1\n02/20/2024,1\n"
    with pytest.raises(DubietyError, match="--dates mdy"):
        values(opened(mixed), trained)
    assert values(opened(mixed, dates="mdy"), trained)[0] == day(2024, 2, 1)


def test_a_missing_code_is_remembered(opened):
    content = "a;b\n" + "".join(f"{'-200,0' if i % 4 == 0 else f'{i},5'};{i}\n" for i in range(20))
    assert "written as -200" in Encoder.of(opened(content)).describe()["a"]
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
    monkeypatch.setattr(read, "LEAST_ROWS", 4)
    assert_same_inputs(opened(FORMS["footnotes"]))
    assert_same_inputs(opened(FORMS["total"]))


def test_text_that_would_run_as_a_formula_is_written_as_text():
    cells = ["=1+1", "@SUM(A1)", " +cmd", "-2+3", "\t=1", "a;=1", 'a "b"', "-1,5", "-", "+44 20"]
    file = io.BytesIO()
    write.write([pa.table({"=name": cells, "x": [-1.5] * 10})], file, "csv")
    back = pd.read_csv(io.BytesIO(file.getvalue()))
    assert back["'=name"].tolist() == ["'" + cell for cell in cells[:5]] + cells[5:]
    assert b'"a;=1",-1.5\n' in file.getvalue()


def zipped(content):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("table.csv", content)
    return file.getvalue()


@pytest.mark.parametrize(
    ("suffix", "pack"),
    [
        ("gz", gzip.compress),
        ("bz2", bz2.compress),
        ("xz", lzma.compress),
        ("zst", lambda content: pa.compress(content, "zstd", asbytes=True)),
        ("zip", zipped),
    ],
)
def test_compressed_text(opened, suffix, pack):
    packed = pack(saved(sep="\t").encode("cp1252"))
    assert_same_inputs(opened(packed, f"table.tsv.{suffix}"))
    with pytest.raises(DubietyError, match="Cannot"):
        opened(packed[:-40], f"table.tsv.{suffix}")


def test_json_and_parquet_folders(opened, tmp_path):
    for name, lines in {"table.jsonl": True, "table.json": False}.items():
        assert_same_inputs(
            opened(TABLE.to_json(orient="records", lines=lines, date_format="iso"), name)
        )
    assert opened('{"a": 1}\n{"b": "x", "a": 2}\n', "t.jsonl")["b"].isna().tolist() == [True, False]
    with pytest.raises(DubietyError, match=r"Line 2 .* not JSON"):
        opened('{"a": 1}\n{"a": \n', "t.jsonl")
    (folder := tmp_path / "parts").mkdir()
    (folder / "_SUCCESS").touch()
    for part in range(15):
        TABLE[2 * part : 2 * part + 2].to_parquet(folder / f"part-{part}.parquet")
    assert_same_inputs(read_table(folder))
    TABLE.to_parquet(tmp_path / "towns", partition_cols=["garden"])
    assert sorted(read_table(tmp_path / "towns")) == sorted(TABLE)


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1252", "Höhe;Maß;Gewicht"),
        ("cp1252", "Día;Tamaño;Señal"),
        ("cp1252", "rent £;bills £;n"),
        ("cp1252", "Durée;Coût €;Âge"),
        ("cp1250", "Długość;Ilość;n"),
        ("cp1251", "Дата;Цена;Площадь"),
        ("cp932", "日付;価格;数量"),
    ],
)
def test_a_code_page_is_found_from_the_header_alone(opened, encoding, names):
    content = names + "".join(f"\r\n{i};{i * i};{i % 7}" for i in range(400))
    assert list(opened(content.encode(encoding))) == names.split(";")


@pytest.mark.parametrize(
    ("above", "names"),
    [
        ("", "land,2020,2021,2022"),
        ("", "land,2022,2017,2012"),
        ("", "land,1/22/20,1/23/20,1/24/20"),
        ("Updated,2024-01-01\n\n", "land,2020,2021,2022"),
        ("Survey of lands\n", "land,2020Q1,2020Q2,2020Q3"),
    ],
)
def test_years_and_dates_as_names(opened, above, names):
    rows = "".join(f"\nland {i},{1500 + 37 * i},{2400 - 31 * i},{i * i}" for i in range(25))
    assert opened(above + names + rows).shape == (25, 4)
    assert list(opened(above + names + rows)) == names.split(",")
    assert len(opened(rows)) == 25


def test_rows_names_without_a_heading(opened):
    for separator in " \t,":
        rows = [['"dose"', '"gain"'], *([f'"{i + 1}"', f"{i % 4}.5", str(i * i)] for i in range(9))]
        frame = opened("\n".join(map(separator.join, rows)), "r.txt")
        assert frame.iloc[3].to_dict() == {"unnamed1": "4", "dose": "3.5", "gain": "9"}
    with pytest.raises(DubietyError, match="outside the table"):
        opened("id,weight\n" + "".join(f"{i},{60 + i},5\n" for i in range(9)))


@pytest.mark.parametrize("notes", [['"big', "b", 'pipe 5"', "d"], ['"Big" Joe', "b", '"', "d"]])
def test_a_stray_quote_between_tabs_is_text(opened, notes):
    content = "n\tnote\n" + "".join(f"{i}\t{note}\n" for i, note in enumerate(notes))
    assert opened(content, "t.tsv")["note"].tolist() == notes


def test_options_stay_with_the_parts_of_a_table(opened):
    frame = opened("a;b\n1.234;x\n2.500;y\n-7;x\n", decimal=",", missing=-7)
    labels = pd.DataFrame({"b": ["x", "y"], "c": [1, 2]})
    for part in (
        frame[["a"]],
        frame.iloc[:].drop(columns="b"),
        pd.concat([frame[:1], frame[1:]]),
        frame.merge(labels, how="left"),
    ):
        np.testing.assert_array_equal(values(part), [1234, 2500, np.nan])
