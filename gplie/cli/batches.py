"""Fits many trajectories as few batches, and hands each its own share of the answers."""

from __future__ import annotations

import math
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

import gplie

from ..groups import Group
from ..inference import ConvergenceError
from ..io import Trajectory
from .inputs import parts_of, path_of
from .reuse import reuse

_POSES_AT_ONCE = 200_000
# Files that differ in length by more than this would be mostly padding in one batch.
_MOST_PADDING = 16


def find_device(name: str) -> torch.device:
    try:
        return torch.zeros(1, dtype=torch.float64, device=name).add(1).cpu().to(name).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise ValueError(f"--device {name} cannot be used: {str(error).splitlines()[0][:200]}") from None


@dataclass(frozen=True)
class Batch:
    """A fitted model of the inputs numbered `members`. Several members make its first batch axis."""

    model: Any
    members: list[int]
    times: Tensor
    poses: Tensor
    group: Group

    def share(self, values: Any, place: int) -> Any:
        return values[place] if len(self.members) > 1 else values

    def found(self, name: str, place: int) -> list[Any]:
        """An entry of the fit's report, for each of a member's joints or bodies, or for its one series."""
        count = self.poses.shape[:-2].numel() // len(self.members)
        if name not in self.model.fit_report:
            return [None] * count
        own = self.share(self.model.fit_report[name], place)
        return own if self.poses.ndim > 2 and len(self.members) == 1 else [own]

    def fitted_times(self, place: int) -> np.ndarray:
        """The times (series, N) at which the fit takes a member's rows to have been read."""
        return np.atleast_2d(self.share(self.model.train_inputs[0], place).numpy(force=True))

    def moves(self) -> Tensor:
        """From each pose to the fitted path (..., N, dim), with positions along the world's axes."""
        times = self.model.train_inputs[0]
        chunks = times.nan_to_num(float(times.nanmedian())).split(self._rows_at_once, -1)
        path = torch.cat([self.model.predict(chunk).mean for chunk in chunks], -2)
        return self.group.decoupled.difference(self.poses, path).cpu()

    def predict(
        self, times: Sequence[np.ndarray], fields: Sequence[str]
    ) -> Iterator[tuple[int, dict[str, Tensor]]]:
        """Each member's posterior at its own times. Covariances come as standard deviations."""
        queries = self._queries(times)
        pieces = defaultdict(list)
        chunks = queries.split(self._rows_at_once, -1)
        for chunk in tqdm(chunks, "predicting", delay=2, leave=False, disable=None):
            posterior = self.model.predict(chunk)
            for field in fields:
                values = getattr(posterior, field)
                pieces[field].append(
                    (values.diagonal(0, -2, -1).sqrt() if "covariance" in field else values).cpu()
                )
        whole = {field: torch.cat(parts, -2) for field, parts in pieces.items()}
        whole["mean"] = self.group.align_signs(whole["mean"])
        for place, k in enumerate(self.members):
            count = len(times[k])
            yield k, {field: self.share(values, place)[..., :count, :] for field, values in whole.items()}

    def sample(self, times: Sequence[np.ndarray], count: int) -> Iterator[tuple[int, Tensor]]:
        """Each member's joint paths (count, ..., M, width)."""
        paths = self.model.predict(self._queries(times)).rsample(torch.Size([count])).cpu()
        for place, k in enumerate(self.members):
            own = paths[:, place] if len(self.members) > 1 else paths
            yield k, self.group.align_signs(own[..., : len(times[k]), :])

    @property
    def _rows_at_once(self) -> int:
        return max(1, _POSES_AT_ONCE // self.poses.shape[:-2].numel())

    def _queries(self, times: Sequence[np.ndarray]) -> Tensor:
        longest = max(len(times[k]) for k in self.members)
        padded = np.stack([np.pad(times[k], (0, longest - len(times[k])), "edge") for k in self.members])
        return torch.tensor(padded, device=self.poses.device).squeeze(0)


def fit_batches(tracks: Sequence[Trajectory], device: str, saved: Path | None = None) -> list[Batch]:
    """Files on one group share a batch. A skeleton is two already: its rotations and its translations.

    With a `saved` model nothing is learned.
    """
    where, longest = find_device(device), max(len(track.times) for track in tracks)
    batches: dict[Any, dict[int, Trajectory]] = defaultdict(dict)
    for k, track in enumerate(tracks):
        for part in parts_of(track):
            length_class = int(math.log(longest / len(part.times), _MOST_PADDING))
            batches[part.group, length_class, k if part.poses.ndim > 2 else None][k] = part
    fitted = []
    for members in batches.values():
        parts = list(members.values())
        times, poses = parts[0].times, parts[0].poses
        options: dict[str, Any] = {}
        if len(parts) > 1:
            times, poses = gplie.pad([part.times for part in parts], [part.poses for part in parts])
        if noises := [part.covariance for part in parts if part.covariance is not None]:
            # Padding rows are missing, so any covariance will do for them.
            padded = [noise[torch.arange(times.shape[-1]).clamp(max=len(noise) - 1)] for noise in noises]
            options["covariance"] = torch.stack(padded).squeeze(0).to(where)
        times, poses = times.to(where), poses.to(where)
        try:
            if saved:
                model = reuse(saved, parts[0].names, times, poses, parts[0].group, **options)
            else:
                model = gplie.fit(times, poses, parts[0].group, progress=sys.stderr.isatty(), **options)
        except (ValueError, ConvergenceError) as error:
            error.add_note(", ".join(str(path_of(tracks[k])) for k in members))
            raise
        fitted.append(Batch(model, list(members), times, poses, parts[0].group))
    return fitted
