"""Batches of clips with different lengths."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..groups import Group
from .inputs import as_tensor


def pad(times: Sequence[Any], poses: Sequence[Any], group: Group | None = None) -> tuple[Any, Tensor]:
    """Stacks clips into times (B, N) and poses (B, N, width), where N is the longest clip's length.

    A shorter clip repeats its last time with NaN poses, which add nothing to any value or gradient.
    Times come back as a tensor in their own dtype, or as an array if they are dates. With `group`, the columns
    of data frames are checked against it.
    """
    if len(times) != len(poses) or not len(times):
        raise ValueError(f"Expected one or more clips, got {len(times)} of times and {len(poses)} of poses.")
    stamps = [t if isinstance(t, Tensor) else np.asarray(t) for t in times]
    clips = [as_tensor(clip, "Each clip", group) for clip in poses]
    for index, (stamp, clip) in enumerate(zip(stamps, clips, strict=True)):
        if (
            stamp.ndim != 1
            or not len(stamp)
            or clip.shape[:1] != stamp.shape
            or clip.shape[1:] != clips[0].shape[1:]
        ):
            raise ValueError(
                f"Clip {index} has times of shape {tuple(stamp.shape)} and poses of shape {tuple(clip.shape)}. "
                "Each clip needs N > 0 times and N poses as wide as the first clip's."
            )
    longest = max(map(len, stamps))
    padded = [stamp[np.minimum(np.arange(longest), len(stamp) - 1)] for stamp in stamps]
    if any(clip.dtype != clips[0].dtype for clip in clips):
        clips = [clip.double() for clip in clips]
    values = pad_sequence(clips, batch_first=True, padding_value=torch.nan)
    if isinstance(padded[0], np.ndarray) and padded[0].dtype.kind not in "iuf":
        return np.stack(padded), values
    return torch.stack([torch.as_tensor(stamp, device=values.device) for stamp in padded]), values
