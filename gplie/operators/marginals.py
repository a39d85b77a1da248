"""The marginals of a process at its own times, for one set of Gaussian sites after another."""

from __future__ import annotations

from torch import Tensor

from ..chain import Chain, SignedSites
from .base import read, variance_of
from .inputs import invert, take_rows
from .observations import in_order
from .packing import Packing
from .prior import PriorOperator


class Marginals:
    """Sorts the prior's times once."""

    def __init__(self, prior: PriorOperator) -> None:
        self._prior = prior
        self._steps, self._order = prior._chain_through(prior.times)
        self._back, self._readouts = invert(self._order), prior.readouts("row").detach()
        if prior.is_mixed:
            self._readouts = take_rows(self._readouts, self._order)

    def chain(self, values: Tensor, noise: Tensor) -> Chain:
        """The chain that observes `values` (..., N) with these variances, some of which may be negative."""
        sites = self._prior._sites(
            "row", Packing(self._prior.times), values[..., None], noise[..., None, None]
        )
        return Chain(self._steps, in_order(SignedSites(*sites) if (noise < 0).any() else sites, self._order))

    def moments(self, chain: Chain) -> tuple[Tensor, Tensor]:
        """The means and variances (..., N) of the process in such a chain."""
        mean, variance = read(self._readouts, chain.means()), variance_of(self._readouts, chain.marginals())
        return take_rows(mean, self._back)[..., 0], take_rows(variance[..., None], self._back)[..., 0]
