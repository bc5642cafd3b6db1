"""The encoder's arithmetic, and its quick paths against the general ones."""

import time

import numpy as np
import pandas as pd
import pytest
import torch

from dubiety import DubietyError
from dubiety.runtime import storage
from dubiety.tables import as_table, learn
from dubiety.tables.columns import Category, Pooled
from dubiety.tables.encode import Encoder
from dubiety.tables.knots import Knotted, Ramped

pytestmark = pytest.mark.filterwarnings("ignore::dubiety.tables.TableWarning")


def mixed(rows=200):
    rng = np.random.default_rng(0)
    gap = rng.random(rows) < 0.1
    when = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 10**8, rows), "s")
    return pd.DataFrame(
        {
            "plain": rng.normal(size=rows),
            "town": np.where(gap, None, rng.choice(["Hull", "York", "Bath"], rows)),
            "gaps": np.where(gap, np.nan, rng.normal(size=rows)).astype(np.float32),
            "skewed": np.exp(4 * rng.normal(size=rows)),
            "coded": np.where(gap, -999, rng.integers(20, 80, rows)),
            "nullable": pd.array(np.where(gap, None, rng.integers(0, 9, rows)), "Int64"),
            "when": when.where(~gap),
            "zoned": when.tz_localize("Etc/GMT-3"),
            "iso": when.strftime("%Y-%m-%d"),
            "british": when.strftime("%d/%m/%Y"),
            "truth": gap,
            "answer": rng.choice(["Yes", "no", None], rows),
            "store_id": rng.integers(0, 9, rows),
            "size": pd.Categorical(rng.choice([0.5, 2, np.nan], rows)),
            "price": [f"${x:,.2f}" for x in rng.uniform(0, 5000, rows)],
            "share": [f"{x}%" for x in rng.integers(5, 99, rows)],
        }
    )


def test_a_row_is_encoded_alike_alone_among_others_and_in_training():
    frame = mixed()
    encoder, values = Encoder.with_values(frame)
    matrix = encoder.encode(frame)
    assert len(encoder.columns) == frame.shape[1]
    np.testing.assert_array_equal(encoder.remember(frame, values), matrix)
    for row in range(40):
        np.testing.assert_array_equal(encoder.encode(frame[row : row + 1]), matrix[[row]])
    np.testing.assert_array_equal(encoder.encode(frame.iloc[:9, ::-1]), matrix[:9])
    np.testing.assert_array_equal(encoder.encode(pd.concat([frame] * 50))[-200:], matrix)


@pytest.mark.parametrize("rows", [1, 30])
def test_later_rows_are_checked_however_few(rows):
    frame = mixed()
    encoder, later = Encoder.of(frame), frame[:rows]
    with pytest.raises(DubietyError, match="'plain' should hold finite numbers"):
        encoder.encode(later.assign(plain=np.inf))
    with pytest.raises(DubietyError, match="'truth' should hold yes or no"):
        encoder.encode(later.assign(truth=2))
    values = encoder.values(as_table(later.assign(plain=7.0, town="Hull"), missing=[7, "hull"]))
    assert np.isnan(values["plain"]).all()
    assert (values["town"] == 0).all()
    unseen = encoder.encode(later.assign(plain=np.nan, town="Leeds", store_id=99))
    np.testing.assert_allclose(unseen[:, -1], 3**0.5)


def test_the_moments_of_each_column_are_its_own():
    frame = mixed()[["plain", "gaps", "coded"]]
    for column in Encoder.of(frame).columns:
        known = frame[column.name].replace(-999, np.nan).dropna().to_numpy(float)
        calm = known.clip(*np.quantile(known, [0.01, 0.99]))
        found = [column.centre, column.spread, column.low, column.high]
        assert found == pytest.approx([calm.mean(), calm.std(), known.min(), known.max()])


def test_ramps_rise_between_their_knots_and_a_gap_is_the_centre():
    frame = pd.DataFrame({"a": [*np.arange(9.0) ** 2, np.nan], "b": np.arange(10.0)})
    encoder = Encoder.of(frame)
    plain, knots = encoder.encode(frame), [-0.5, 0.25, 1.0]
    encoder.columns[0] = Ramped(**vars(encoder.columns[0]), knots=knots)
    encoded = storage.loads(*storage.dumps(encoder)).encode(frame)
    ramps = np.clip((plain[:, :1] - knots[:-1]) / np.diff(knots), 0, 1)
    np.testing.assert_allclose(encoded, np.c_[plain[:, :2], ramps, plain[:, 2:]], atol=1e-6)
    np.testing.assert_array_equal(encoder.encode(frame), encoded)
    with pytest.raises(DubietyError, match="distinct and sorted"):
        Ramped(**vars(encoder.columns[1]), knots=[0.0, 0.0])


def test_curves_are_straight_between_their_knots_and_level_beyond():
    frame = pd.DataFrame({"a": np.arange(20.0), "b": np.arange(20.0) ** 2})
    encoder = Encoder.of(frame)
    z = encoder.encode(frame)[:, 1]
    curves = [([-0.5, 0.25, 1.0], [2.0, -1.0, 3.0]), ([0.0, 0.5], [0.0, 1.0])]
    encoder.columns[1] = Ramped(**vars(encoder.columns[1]), curves=curves)
    encoded = storage.loads(*storage.dumps(encoder)).encode(frame)
    np.testing.assert_allclose(encoded[:, 2:4].T, [np.interp(z, *c) for c in curves], atol=1e-6)


def test_knots_interpolate_and_a_gap_touches_none():
    frame = pd.DataFrame({"a": [*np.arange(9.0) ** 2, np.nan]})
    encoder = Encoder.of(frame)
    plain = encoder.encode(frame)
    grids = [plain[:9:step, 0].tolist() for step in (4, 2)]
    encoder.columns = [column := Knotted(**vars(encoder.columns[0]), grids=grids)]
    encoded = encoder.encode(pd.DataFrame({"a": [*frame["a"], 1e3]}))
    np.testing.assert_array_equal(encoded[:10, :2], plain[:, :2])
    for grid, span in zip(column.grids, column.spans, strict=True):
        np.testing.assert_allclose(encoded[:9, span] @ grid, plain[:9, 0], atol=1e-6)
        np.testing.assert_allclose(encoded[:, span].sum(1), [1] * 9 + [0, 1], atol=1e-6)
        assert encoded[10, span][-1] == 1


def test_a_pooled_label_has_its_row_of_the_table():
    frame = pd.DataFrame({"a": list("pqrs") * 3, "b": list("uv") * 6, "c": list("xyz") * 4})
    encoder = Encoder.of(frame)
    first, last = torch.arange(10.0).reshape(5, 2), -torch.arange(1.0, 5)[:, None]
    encoder.columns[0] = Pooled(**vars(encoder.columns[0]), common=[2, 0], table=first)
    encoder.columns[2] = Pooled(**vars(encoder.columns[2]), common=[], table=last)
    encoder = storage.loads(*storage.dumps(encoder))
    later = pd.DataFrame({"a": ["p", "r", "s", "new"], "b": list("uvwu"), "c": list("zxy?")})
    assert encoder.encode(later).tolist() == [
        [0, 1, 0, 1, 1, 0, -3, 0],
        [1, 0, 4, 5, 0, 1, -1, 0],
        [0, 0, 6, 7, 0, 0, -2, 1],
        [0, 0, 8, 9, 1, 0, -4, 0],
    ]
    assert encoder.unusual(later)[3] == "a has an unseen label; c has an unseen label"


@pytest.mark.parametrize(
    ("levels", "rows"), [(3000, 10_000), pytest.param(100_000, 500_000, marks=pytest.mark.slow)]
)
def test_many_levels_are_labels_and_cost_a_row_nothing(levels, rows):
    ids = np.random.default_rng(0).permutation(rows) % levels
    frame = pd.DataFrame({"customer_id": ids, "shop": [f"shop {i}" for i in ids]})
    encoder, values = Encoder.with_values(frame)
    assert [(type(c), len(c.levels)) for c in encoder.columns] == [(Category, levels)] * 2
    table = torch.arange(levels + 1.0)[:, None]
    encoder.columns = [Pooled(**vars(c), common=[], table=table) for c in encoder.columns]
    np.testing.assert_array_equal(encoder.remember(frame, values)[:, 1], values["shop"])
    new = pd.DataFrame({"customer_id": [-5], "shop": ["new"]})
    assert encoder.encode(new).tolist() == [[levels, levels, 0]]
    start = time.process_time()
    for _ in range(20):
        encoder.encode(new)
    assert time.process_time() - start < 0.05  # a lookup made each time takes several times this


def test_what_is_too_large_is_refused(monkeypatch):
    labels = pd.Categorical(np.tile(np.arange(5001), 3))
    frame = pd.DataFrame(dict.fromkeys("abcdefghij", labels))
    encoder = Encoder.of(frame)
    with pytest.raises(DubietyError, match="50,011 inputs; the limit is 50,000"):
        encoder.encode(frame[:1])
    monkeypatch.setattr(learn, "MAX_LEVELS", 5000)
    with pytest.raises(DubietyError, match="5,001 categories; the limit is 5,000"):
        Encoder.of(frame)
