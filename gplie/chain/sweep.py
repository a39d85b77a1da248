"""The chain as compiled loops over time, for the CPU. Tensors have exactly one batch axis."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..compiled.algebra import symmetric, where
from ..compiled.launch import allocate, launch
from ..compiled.matrix import Matrix
from ..compiled.trace import Scalar, Variable, loop, when
from . import formulas
from .model import Filtered, Sites, Smoothed, Steps, accumulate


def run_filter(steps: Steps, sites: Sites, keep: bool) -> tuple[Tensor, Filtered | None]:
    """(Σ vᵀS⁻¹v, Σ log det S, the number of observed values) of shape (batch, 3), and the history."""
    batch, length, rows, _ = sites.value.shape
    n = steps.size
    shapes = [(n, 1), (n, n), (rows, n), (rows, rows), (rows, 1)]
    history = Filtered(*(allocate(batch, length, *shape) for shape in shapes)) if keep else None
    totals = allocate(batch, 1, 1, 3)
    launch(_filter, batch, length, steps, sites, totals, history)
    return totals.view(batch, 3), history


def means(steps: Steps, sites: Sites, history: Filtered) -> Tensor:
    batch, length, n, _ = history.mean.shape
    result = allocate(batch, length, n, 1)
    launch(_means, batch, length, steps, sites, history, result)
    return result


def covariances(steps: Steps, sites: Sites, history: Filtered) -> Smoothed:
    batch, length, n, _ = history.covariance.shape
    result = Smoothed(*(allocate(batch, length, n, n) for _ in Smoothed._fields))
    launch(_covariances, batch, length, steps, history.covariance, result)
    return result


def residuals(steps: Steps, sites: Sites, history: Filtered) -> tuple[Tensor, Tensor]:
    """u and D, which are the gradients of Σ vᵀS⁻¹v / 2 in z and of Σ log det S in R."""
    batch, length, rows, _ = sites.value.shape
    result = (_zeros(batch, length, rows, 1), _zeros(batch, length, rows, rows))
    launch(_adjoint, batch, length, steps, sites, history, None, None, None, result)
    return result


def gradients(
    steps: Steps, sites: Sites, history: Filtered, weights: Tensor, wanted: list[bool]
) -> list[Tensor | None]:
    """The gradient of weights · (Σ vᵀS⁻¹v, Σ log det S) to each wanted field of the steps, then the sites."""
    batch, length = sites.value.shape[:2]
    results = [_zeros(*f.shape) if want else None for f, want in zip((*steps, *sites), wanted, strict=True)]
    to_steps, to_sites = type(steps)(*results[:-3]), Sites(*results[-3:])
    launch(_adjoint, batch, length, steps, sites, history, weights[:, None, None], to_steps, to_sites, None)
    return results


def _zeros(*shape: int) -> Tensor:
    return torch.from_numpy(np.zeros(shape))


def _at(buffers: Any, k: Scalar) -> Any:
    return type(buffers)(*(None if buffer is None else buffer[k] for buffer in buffers))


def _is_observed(site: Sites) -> Scalar:
    return ~site.value.sum().isnan()


class _LogProduct:
    """A sum of logarithms that takes one only when the running product nears the end of its range."""

    def __init__(self) -> None:
        self._product, self._logged = Variable(1.0), Variable(0.0)

    def include(self, factor: Scalar) -> None:
        product = self._product.get() * factor
        self._product.set(product)
        with when(~((product > 1e-100) & (product < 1e100))):
            self._logged.set(self.total())
            self._product.set(1.0)

    def total(self) -> Scalar:
        return self._logged.get() + self._product.get().log()


def _filter(length: Scalar, steps: Steps, sites: Sites, totals: Any, history: Filtered | None) -> None:
    reader = steps.reader(length, None)
    mean, covariance = Matrix.zeros(steps.size, 1), Matrix.zeros(steps.size, steps.size)
    quadratic, log_determinant, observed = Variable(0.0), _LogProduct(), Variable(0.0)
    for k in loop(0, length):
        mean[...], covariance[...] = formulas.predict(mean, covariance, *reader.at(k))
        site = _at(sites, k)
        with when(_is_observed(site)):
            step, distance, pivots = formulas.update(mean, covariance, site)
            mean[...], covariance[...] = step.mean, step.covariance
            quadratic.set(quadratic.get() + distance.item())
            observed.set(observed.get() + pivots.shape[0])
            for j in range(pivots.shape[0]):
                log_determinant.include(pivots.item(j))
            if history is not None:
                history.gain[k], history.precision[k], history.weighted[k] = step[2:]
        if history is not None:
            history.mean[k], history.covariance[k] = mean, covariance
    for j, total in enumerate((quadratic.get(), log_determinant.total(), observed.get())):
        totals[0].put(0, j, total)


def _means(length: Scalar, steps: Steps, sites: Sites, history: Filtered, result: Any) -> None:
    reader = steps.reader(length, None)
    gradient = Matrix.zeros(steps.size, 1)
    for k in loop(0, length, reverse=True):
        site, step = _at(sites, k), _at(history, k)
        result[k] = step.mean + step.covariance.mT @ gradient
        with when(_is_observed(site)):
            gradient[...] = formulas.absorb_gradient(gradient, site, step)[1]
        gradient[...] = reader.at(k)[0].mT @ gradient


def _covariances(length: Scalar, steps: Steps, filtered: Any, result: Smoothed) -> None:
    reader = steps.reader(length, None)
    last = length - 1
    result.covariance[last] = result.residual[last] = symmetric(filtered[last])
    result.gain[last] = 0.0
    for k in loop(0, last, reverse=True):
        transition, _, noise = reader.at(k + 1)
        gain, residual = formulas.reverse(filtered[k], transition, noise)
        result.gain[k], result.residual[k] = gain, residual
        result.covariance[k] = symmetric(gain @ result.covariance[k + 1] @ gain.mT + residual)


def _adjoint(
    length: Scalar,
    steps: Steps,
    sites: Sites,
    history: Filtered,
    weight_buffer: Any,
    to_steps: Steps | None,
    to_sites: Sites | None,
    residuals: tuple[Any, Any] | None,
) -> None:
    reader = steps.reader(length, to_steps)
    gradient, hessian = Matrix.zeros(steps.size, 1), Matrix.zeros(steps.size, steps.size)
    if weight_buffer is not None:
        weights = weight_buffer[0].item(0, 0), weight_buffer[0].item(0, 1)
    for k in loop(0, length, reverse=True):
        site, step = _at(sites, k), _at(history, k)
        with when(_is_observed(site)):
            residual, new_gradient = formulas.absorb_gradient(gradient, site, step)
            precision, new_hessian = formulas.absorb_hessian(hessian, site, step)
            if residuals is not None:
                residuals[0][k], residuals[1][k] = residual, precision
            if to_sites is not None:
                pulled = formulas.site_gradients(
                    weights, residual, precision, (gradient, hessian), step, site
                )
                for buffer, value in zip(to_sites, pulled, strict=True):
                    accumulate(buffer, k, value)
            gradient[...], hessian[...] = new_gradient, new_hessian
        transition = reader.at(k)[0]
        if to_steps is not None:
            before, exists = _at(history, where(k > 0, k - 1, 0)), where(k > 0, 1.0, 0.0)
            to_transition, to_shift, to_noise = formulas.step_gradients(
                weights, gradient, hessian, transition, before.mean, before.covariance
            )
            reader.pull(k, to_transition * exists, to_shift, to_noise)
        gradient[...], hessian[...] = transition.mT @ gradient, transition.mT @ hessian @ transition
    if to_steps is not None:
        reader.finish()
