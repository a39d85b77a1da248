"""The rows of a comparison: each turns a split into predictions."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

import gpytorch
import torch
from torch import Tensor

from ..fitting.fit import fit
from ..inference import ConvergenceError
from ..kernels import BrownianKernel, IntegratedKernel, MaternKernel, ScaleKernel
from ..models import LieGP
from .discrete import autoregressive
from .euclidean import coordinate_names, euclidean
from .evidence import Incomparable, log_evidence
from .predictions import Prediction, geodesic, predict
from .split import Split

_AR_ORDERS, _USUAL_AR_ORDER = range(1, 7), 3
_fit = partial(fit, progress=False)


class Fitted(NamedTuple):
    """Each task's predictions, and a function that gives the log-evidence or raises `Incomparable`."""

    predictions: dict[str, Prediction]
    log_evidence: Callable[[], float]


class Row(NamedTuple):
    kind: str
    run: Callable[[], Fitted]
    is_default: bool = True


class Priors:
    """The built-in rows for one split. They share its automatic fit."""

    def __init__(self, split: Split) -> None:
        self.split, axes = split, torch.Size([split.group.dim])

        def scaled(kernel: Any) -> ScaleKernel:
            return ScaleKernel(kernel, batch_shape=axes)

        kernels: dict[str, Any] = {"Brownian motion": scaled(BrownianKernel())}
        for place in ("path", "velocity"):
            for order in (1, 3, 5):
                kernel = scaled(MaternKernel(order / 2, batch_shape=axes))
                kernels[f"Matern {order}/2 {place}"] = kernel if place == "path" else IntegratedKernel(kernel)
        self.rows = {
            "automatic": Row("Lie", lambda: self._predict(self._automatic)),
            **{name: self.custom(name, kernel) for name, kernel in kernels.items()},
            **{
                f"AR({p})": Row("Lie", partial(self._autoregressive, p), p == _USUAL_AR_ORDER)
                for p in _AR_ORDERS
            },
            "geodesic": Row("Lie", self._geodesic),
            **{
                name: Row("Euclidean", partial(self._euclidean, name))
                for name in coordinate_names(split.group)
            },
        }

    def custom(self, name: str, prior: Any) -> Row:
        """A row from a kernel, from options of `fit`, or from a function like `fit`."""
        if isinstance(prior, gpytorch.kernels.Kernel):
            prior = {"kernel": prior}
        make = partial(_fit, **prior) if isinstance(prior, Mapping) else prior
        if not callable(make) or isinstance(make, torch.nn.Module):
            raise TypeError(
                f"extra[{name!r}] must be a kernel, a dict of options for gplie.fit, or a function of (times, "
                f"poses, group) that returns a fitted LieGP; got {type(prior).__name__}."
            )

        def run() -> Fitted:
            split = self.split
            model = make(split.times.clone(), split.poses.clone(), split.group)
            is_plain = isinstance(model, LieGP) and not model.batch_shape and not model.other_likelihoods
            has_rows = is_plain and (
                model.fit_report.get("restamped") or torch.equal(model.train_inputs[0], split.times)
            )
            if not (has_rows and model.group == split.group):
                raise ValueError(
                    f"{name!r} must give one LieGP on {split.group}, of the rows that it was given."
                )
            return self._predict(model)

        return Row("Lie", run)

    @cached_property
    def guide(self) -> Tensor:
        split = self.split
        with suppress(ConvergenceError, ValueError):
            return self._automatic.predict(split.times).mean
        return geodesic(split.group, split.times, split.poses, split.times)

    @cached_property
    def _automatic(self) -> LieGP:
        return _fit(self.split.times, self.split.poses, self.split.group)

    def _predict(self, model: LieGP) -> Fitted:
        predictions = {task: law.on(model.group) for task, law in predict(model, self.split).items()}
        return Fitted(predictions, partial(log_evidence, model, self.split))

    def _euclidean(self, name: str) -> Fitted:
        return Fitted(*euclidean(name, self.split, self.guide, _fit))

    def _autoregressive(self, order: int) -> Fitted:
        reason = "Its likelihood leaves out the poses that follow a held-out one."
        return Fitted(autoregressive(order, self.split), partial(_refuse, reason))

    def _geodesic(self) -> Fitted:
        split, predictions = self.split, {}
        for name, task in split.tasks.items():
            before = split.times[task.origins] if name == "forecast" else None
            mean = geodesic(split.group, split.times, split.poses, split.times[task.rows], before)
            predictions[name] = Prediction(mean.cpu())
        return Fitted(predictions, partial(_refuse, "It has no density."))


def _refuse(reason: str) -> float:
    raise Incomparable(reason)
