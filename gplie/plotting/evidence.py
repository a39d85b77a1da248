"""The evidence against a lengthscale."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt

from ..comparison import evidence_profile
from ..models import LieGP


def plot_evidence(
    model: LieGP,
    lengthscales: Any = None,
    *,
    refit: bool = True,
    name: str | None = None,
    axes: Sequence[int] | None = None,
    label: str | None = None,
    ax: Any = None,
) -> Any:
    """Draws `gplie.comparison.evidence_profile`, which takes the same arguments, and returns the axes.

    A dot marks the highest evidence, and ticks at the bottom the model's own values. The legend gives `label`,
    and says whether the other hyperparameters were refitted or held. Pass `ax` to add a curve to a plot.
    """
    profile = evidence_profile(model, lengthscales, refit=refit, name=name, axes=axes)
    if profile.isna().all():
        raise ValueError("The model has no evidence at these lengthscales. Try some nearer to its own.")
    ax = ax or plt.figure(layout="constrained").add_subplot()
    others = f"other hyperparameters {'refitted' if refit else 'held'}"
    text = others if label is None else f"{label} ({others})"
    (curve,) = ax.plot(profile.index, profile.to_numpy(), ".-", markersize=4, label=text)
    look, fitted = {"color": curve.get_color()}, profile.attrs["fitted"]
    ax.plot(profile.idxmax(), profile.max(), "o", **look)
    ax.plot(
        fitted, [0] * len(fitted), ls="", marker=2, markersize=10, transform=ax.get_xaxis_transform(), **look
    )
    kind = str(profile.index.name).rpartition(".")[2].removesuffix("_length")
    ax.set(xscale="log", xlabel=f"{kind} (s)", ylabel="log-evidence (nats)")
    ax.ticklabel_format(axis="y", useOffset=False)
    for entry in ax.legend(frameon=False).get_texts():
        entry.set_parse_math(False)
    return ax
