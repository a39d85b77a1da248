"""Stamps of every dtype become the right seconds."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import torch

import gplie

from ..paths import lie_gp

SECONDS = [0, 2, 3, 7, 8]
ANGLES = np.sin(SECONDS)[:, None]
START = datetime.datetime(2024, 3, 1, tzinfo=datetime.UTC)
OBJECTS = {
    "floats": float,
    "integers": int,
    "both": lambda t: t if t % 2 else float(t),
    "decimals": Decimal,
    "numbers as text": lambda t: str(2000 + t),
    "durations": lambda t: datetime.timedelta(seconds=t),
    "dates": lambda t: START + datetime.timedelta(seconds=t),
    "dates as text": lambda t: f"2024-03-01 10:00:0{t}",
}


def seconds_of(times, **options):
    stamps = lie_gp(gplie.Circle(), times, ANGLES[: len(times)], **options).train_inputs[0].flatten()
    return [stamp - stamps[0].item() for stamp in stamps.tolist()]


@pytest.mark.parametrize("kind", OBJECTS)
def test_objects_are_read_as_what_they_are(kind):
    table = pd.DataFrame({"t": list(map(OBJECTS[kind], SECONDS)), "label": "a"})
    assert seconds_of(table.to_numpy()[:, 0]) == SECONDS


def test_whole_nanoseconds_as_objects_keep_every_digit():
    stamps = np.array([1_700_000_000_000_000_001 + 1_000_001 * t for t in SECONDS], dtype=object)
    assert seconds_of(stamps, time_unit="ns") == [1_000_001 * t for t in SECONDS]


def test_numbers_among_dates_are_refused():
    with pytest.raises(ValueError, match="all numbers or all dates"):
        seconds_of(np.array([0.5, START], dtype=object))


@pytest.mark.parametrize(
    ("first", "unit"), [(1700, "ns"), (1700, "us"), (1200, "s"), (1200, "D"), (1200, "Y")]
)
def test_dates_centuries_apart(first, unit):
    years = [first, 1900, 2250]
    dates = np.array(list(map(str, years)), dtype=f"M8[{unit}]")
    expected = [(datetime.date(y, 1, 1) - datetime.date(first, 1, 1)).total_seconds() for y in years]
    assert seconds_of(dates) == pytest.approx(expected, rel=1e-15)


def test_nanoseconds_centuries_apart_come_back():
    stamps = torch.tensor([-8, 0, 8]) * 10**18
    model = lie_gp(gplie.Circle(), stamps, ANGLES[:3], time_unit="ns")
    assert torch.equal(model.train_inputs[0].flatten(), stamps)
