"""The chain as compiled loops over time, for the CPU. Tensors have exactly one batch axis."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..compiled.algebra import solve, symmetric, where
from ..compiled.launch import launch
from ..compiled.matrix import Matrix
from ..compiled.memory import allocate
from ..compiled.trace import Scalar, Variable, loop, when
from . import formulas
from .model import Filtered, Sites, Smoothed, Start, Steps, accumulate
from .signed import solver


def run_filter(steps: Steps, sites: Sites, start: Start | None, keep: bool) -> tuple[Tensor, Filtered | None]:
    """(Σ vᵀS⁻¹v, Σ log det S, the number of observed values) of shape (batch, 3), and the history."""
    batch, length, rows, _ = sites.value.shape
    n = steps.size
    shapes = [(n, 1), (n, n), (rows, n), (rows, rows), (rows, 1)]
    history = Filtered(*(allocate(batch, length, *shape) for shape in shapes)) if keep else None
    totals = allocate(batch, 1, 1, 3)
    launch(filter_steps, batch, length, steps, sites, start, totals, history)
    return totals.view(batch, 3), history


def means(steps: Steps, sites: Sites, history: Filtered) -> Tensor:
    """As m + C λ̃, whose rounding grows with the square of C where a reading leaves part of it wide."""
    result = allocate(*history.mean.shape)
    launch(_means, *result.shape[:2], steps, sites, history, result)
    return result


def means_by_gains(steps: Steps, sites: Sites, history: Filtered) -> Tensor:
    result = allocate(*history.mean.shape)
    launch(smooth_means, *result.shape[:2], steps, history.mean, history.covariance, result)
    return result


def covariances(steps: Steps, sites: Sites, history: Filtered, keeps_links: bool = True) -> Smoothed:
    """Without `keeps_links`, each step's gain and residual overwrite the last's."""
    batch, length, n, _ = history.covariance.shape
    links = length if keeps_links else 1
    result = Smoothed(*(allocate(batch, kept, n, n) for kept in (length, links, links)))
    launch(smooth_covariances, batch, length, steps, history.covariance, result, solver(sites))
    return result


def marginals(steps: Steps, sites: Sites, history: Filtered) -> Tensor:
    return covariances(steps, sites, history, keeps_links=False).covariance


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
    to_steps, to_sites = _gradient_buffers(steps, sites, wanted)
    launch(_adjoint, batch, length, steps, sites, history, weights[:, None, None], to_steps, to_sites, None)
    return [*to_steps, *to_sites]


def mean_gradients(
    steps: Steps, sites: Sites, history: Filtered, tilt: Tensor, wanted: list[bool]
) -> list[Tensor | None]:
    """The gradient of Σ tiltₖ · m̂ₖ to the same fields."""
    batch, length, rows, _ = sites.value.shape
    to_steps, to_sites = _gradient_buffers(steps, sites, wanted)
    tilted = history._replace(
        mean=allocate(batch, length, steps.size, 1), weighted=allocate(batch, length, rows, 1)
    )
    launch(_mean_adjoint, batch, length, steps, sites, history, tilt, tilted, to_steps, to_sites)
    return [*to_steps, *to_sites]


def _gradient_buffers(steps: Steps, sites: Sites, wanted: list[bool]) -> tuple[Steps, Sites]:
    buffers = [_zeros(*f.shape) if want else None for f, want in zip((*steps, *sites), wanted, strict=True)]
    return type(steps)(*buffers[:-3]), Sites(*buffers[-3:])


def _zeros(*shape: int) -> Tensor:
    return torch.from_numpy(np.zeros(shape))


def _at(buffers: Any, k: Any) -> Any:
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


def filter_steps(
    length: Scalar, steps: Steps, sites: Sites, start: Start | None, totals: Any, history: Filtered | None
) -> None:
    reader = steps.reader(length, None)
    mean, covariance = Matrix.zeros(steps.size, 1), Matrix.zeros(steps.size, steps.size)
    if start is not None:
        mean[...], covariance[...] = _at(start, 0)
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


def smooth_means(length: Scalar, steps: Steps, mean: Any, covariance: Any, result: Any) -> None:
    reader = steps.reader(length, None)
    result[length - 1] = mean[length - 1]
    for k in loop(0, length - 1, reverse=True):
        transition, shift, noise = reader.at(k + 1)
        result[k] = mean[k] + formulas.pull_mean(
            mean[k], covariance[k], transition, shift, noise, result[k + 1]
        )


def smooth_covariances(
    length: Scalar, steps: Steps, filtered: Any, result: Smoothed, solve: Any = solve
) -> None:
    reader = steps.reader(length, None)
    last = length - 1
    result.covariance[last] = result.residual[last] = symmetric(filtered[last])
    result.gain[last] = 0.0
    for k in loop(0, last, reverse=True):
        transition, _, noise = reader.at(k + 1)
        gain, residual = formulas.reverse(filtered[k], transition, noise, solve)
        result.gain[k], result.residual[k] = gain, residual
        result.covariance[k] = symmetric(gain @ (result.covariance[k + 1] @ gain.mT) + residual)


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
        gradient[...], hessian[...] = transition.mT @ gradient, formulas.sandwich(transition.mT, hessian)
    if to_steps is not None:
        reader.finish()


def _mean_adjoint(
    length: Scalar,
    steps: Steps,
    sites: Sites,
    history: Filtered,
    tilt: Any,
    tilted: Filtered,
    to_steps: Steps,
    to_sites: Sites,
) -> None:
    """Σ tilt · m̂ is the log-likelihood's derivative as the density is tilted by exp(ε Σ tilt · s).

    So its gradients are the derivatives of the log-likelihood's. They take one more smoothing of means, in
    which the tilt is the only datum.
    """
    reader = steps.reader(length, to_steps)
    mean = Matrix.zeros(steps.size, 1)
    for k in loop(0, length):
        site, step = _at(sites, k), _at(history, k)
        mean[...] = reader.at(k)[0] @ mean
        with when(_is_observed(site)):
            innovation = formulas.observe(site, mean) * -1.0
            tilted.weighted[k] = step.precision @ innovation
            mean += step.gain.mT @ innovation
        mean += step.covariance.mT @ tilt[k]
        tilted.mean[k] = mean

    def smoothed(k: Scalar) -> list[Matrix]:
        return [part.mean[k] + history.covariance[k].mT @ g for part, g in zip(parts, later, strict=True)]

    parts, later = (history, tilted), (Matrix.zeros(steps.size, 1), Matrix.zeros(steps.size, 1))
    for k in loop(0, length, reverse=True):
        site, states = _at(sites, k), smoothed(k)
        later[1][...] = later[1] + tilt[k]
        with when(_is_observed(site)):
            absorbed = [
                formulas.absorb_gradient(g, site, _at(p, k)) for p, g in zip(parts, later, strict=True)
            ]
            (residual, later[0][...]), (tilted_residual, later[1][...]) = absorbed
            if to_sites.design is not None:
                to_design = residual @ states[1].mT + tilted_residual @ states[0].mT
                to_sites.design.add(k, to_design[..., :, : site.design.shape[1]])
            accumulate(to_sites.value, k, tilted_residual * -1.0)
            accumulate(to_sites.noise, k, symmetric(residual @ tilted_residual.mT))
        transition, (gradient, tilted_gradient) = reader.at(k)[0], (g.clone() for g in later)
        later[0][...], later[1][...] = transition.mT @ gradient, transition.mT @ tilted_gradient
        states = smoothed(where(k > 0, k - 1, 0))
        to_transition = (gradient @ states[1].mT + tilted_gradient @ states[0].mT) * where(k > 0, 1.0, 0.0)
        reader.pull(k, to_transition, tilted_gradient, symmetric(gradient @ tilted_gradient.mT))
    reader.finish()
