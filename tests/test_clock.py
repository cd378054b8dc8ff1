"""Dates become numbers from the first of them, and come back."""

from datetime import UTC, date, datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest

from zakai import InputError, Samples
from zakai.descriptions.tables.clock import Clock

TEXTS = ["2024-03-01T06:00:00", "2024-02-28T00:00:00", "2024-02-28T00:00:01.8"]
STAMPS = np.array(TEXTS, "M8[us]")
INDEX = pd.DatetimeIndex(STAMPS)
OSLO = INDEX.tz_localize("UTC").tz_convert("Europe/Oslo")


@pytest.mark.parametrize(
    ("times", "zoned"),
    [
        *((t, False) for t in (TEXTS, STAMPS, STAMPS.tolist(), INDEX, pd.Series(INDEX), pd.Series(TEXTS))),
        *((t, True) for t in ([f"{t}Z" for t in TEXTS], OSLO, pd.Series(OSLO), list(OSLO))),
        (pl.Series(STAMPS).dt.replace_time_zone("UTC").dt.convert_time_zone("Asia/Tokyo"), True),
    ],
)
def test_round_trip(times, zoned):
    clock, hours = Clock.read(times, "hours")
    np.testing.assert_allclose(hours, [54, 0, 0.0005], rtol=1e-15)
    assert (clock.stamps(hours) == STAMPS).all() and clock.zoned == zoned
    assert clock.name(1.5) == f"2024-02-28T01:30:00{'Z' * zoned} (t = 1.5)"


def test_further_times():
    clock = Samples(TEXTS, [1, 2, 3], "x", 1, time_unit="day").clock
    assert clock.numbers(date(2024, 2, 27)) == [-1]
    assert clock.numbers([2.5]) == [2.5]
    assert clock.numbers(np.timedelta64(6, "h")) == clock.numbers([timedelta(hours=6)]) == [0.25]
    assert clock.numbers(()).shape == (0,)


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (lambda: Clock.read(TEXTS, None), "time_unit"),
        (lambda: Clock.read(TEXTS, "huor"), "did you mean 'hour'"),
        (lambda: Clock.read(np.array(["NaT"], "M8[s]"), "day"), "NaT"),
        (lambda: Clock().numbers("2024-01-01", "start"), "start: .* is a date"),
        (lambda: Clock.read(TEXTS, "day")[0].numbers(datetime(2024, 1, 1, tzinfo=UTC)), "has a zone"),
        (lambda: Clock.read(OSLO, "day")[0].numbers("2024-01-01 12:00"), "has no zone"),
    ],
)
def test_refusals(job, message):
    with pytest.raises(InputError, match=message):
        job()
