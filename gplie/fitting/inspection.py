"""What the rows show of the logger and the clock, before any model of the motion."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from ..inference import Sensor
from .copies import without_copies


class Inspection(NamedTuple):
    #: The rows to fit, in their own order and shape. One that is no new reading is missing.
    sensor: Sensor
    #: The variance (..., dim) that rounding adds to each pose in the body frame, if there is any.
    least_noise: Tensor | None
    #: Plain values for the fit's report. The sentences under "notes" are printed in the summary.
    report: dict[str, Any]


def inspect_rows(sensor: Sensor) -> Inspection:
    return Inspection(replace(sensor, readings=without_copies(sensor)), None, {})
