"""The table of `gplie.compare` as a chart."""

from __future__ import annotations

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from ..comparison import ties
from ..comparison.predictions import LEVEL
from ..comparison.scores import SCORES, spread_over, task_title
from ..comparison.split import TASKS

_COLOURS = {"Lie": "C0", "Euclidean": "C1"}
# A density this many nats behind the best would squeeze the others into one point.
_FAR_BEHIND = 10.0


def plot_comparison(table: pd.DataFrame) -> np.ndarray:
    """Draws each prior's scores with their standard errors. Returns the axes (tasks, scores).

    A filled mark is the best of its panel, or cannot be told from it.
    """
    scores, tied = [score for score in SCORES if f"{TASKS[0]}_{score}" in table], ties(table)
    if not scores:
        raise ValueError("The table has no scores to draw.")
    size = (2 + 3 * len(scores), len(TASKS) * (0.9 + 0.19 * len(table)) + 0.6)
    figure, axes = plt.subplots(
        len(TASKS), len(scores), sharey=True, squeeze=False, figsize=size, layout="constrained"
    )
    rows, colours = np.arange(len(table)), table["kind"].map(_COLOURS).to_numpy()
    for task, panels in zip(TASKS, axes, strict=True):
        for score, ax in zip(scores, panels, strict=True):
            column, (label, factor) = f"{task}_{score}", SCORES[score]
            values, errors = (factor * table[name].to_numpy() for name in (column, f"{column}_se"))
            is_off = (values < pd.Series(values).max() - _FAR_BEHIND) & (score == "log_density")
            shown = np.where(is_off, np.nan, values)
            fill = np.where(tied.get(column, False), colours, "white")
            ax.hlines(rows, shown - errors, shown + errors, colours, linewidth=1)
            ax.scatter(shown, rows, 26, fill, edgecolors=colours, zorder=3)
            for row in rows[is_off]:
                place = {"transform": ax.get_yaxis_transform(), "va": "center"}
                text = f"← {values[row]:.3g} ± {errors[row]:.2g}" + ", tied" * bool(tied[column].iloc[row])
                ax.text(0.01, row, text, color=colours[row], fontsize=8, **place)
            if score == "coverage":
                ax.axvline(factor * LEVEL, color="0.5", linestyle="--", linewidth=0.8)
            elif score.endswith("error") and pd.Series(values).max() > 10 * pd.Series(values).min() > 0:
                ax.set_xscale("log")
                ax.xaxis.set(major_locator=LogLocator(subs=(1, 3)), minor_formatter=NullFormatter())
                ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
            else:
                ax.locator_params("x", nbins=4)
            ax.set_xlabel(label)
            ax.grid(axis="y", color="0.93")
        panels[0].set_title(task_title(table, task), loc="left", fontweight="bold")
        panels[0].set_yticks(rows, table.index, parse_math=False)
    axes[0, 0].set_ylim(len(table) - 0.4, -0.6)
    marks = [(kind, colour, "white") for kind, colour in _COLOURS.items()] + [
        ("best, or tied with it", "0.3", "0.3")
    ]
    handles = [
        Line2D([], [], marker="o", ls="", label=text, color=edge, mfc=face) for text, edge, face in marks
    ]
    handles.append(
        Line2D([], [], color="0.3", linewidth=1, label=f"standard error over {spread_over(table)}")
    )
    figure.legend(handles=handles, loc="outside lower center", ncols=len(scores) + 1, frameon=False)
    return axes
