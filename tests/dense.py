"""Short O(N³) twins of the fast paths."""

import math

import torch


def chain_joint(transition, shift, noise):
    """The mean and covariance of all of a chain's states, stacked."""
    length, n, _ = transition.shape
    below = torch.block_diag(*transition[1:]) if length > 1 else torch.zeros(0, 0)
    spread = (torch.eye(length * n) - torch.nn.functional.pad(below, (0, n, n, 0))).inverse()
    return spread @ shift.flatten(), spread @ torch.block_diag(*noise) @ spread.T


def chain_posterior(steps, sites):
    """The log-likelihood, posterior mean and covariance, K⁻¹(z − E z) and K⁻¹."""
    design, value, noise = sites
    length, n = len(value), steps[0].shape[-1]
    mean, covariance = chain_joint(*(part.expand(length, -1, -1) for part in steps))
    seen = (~value.isnan().any(-2)).expand(-1, value.shape[1]).flatten()
    design = torch.nn.functional.pad(design, (0, n - design.shape[-1])).expand(length, -1, -1)
    design = torch.block_diag(*design)[seen]
    total = design @ covariance @ design.T + torch.block_diag(*noise.expand(length, -1, -1))[seen][:, seen]
    residual, inverse = value.flatten()[seen] - design @ mean, total.inverse()
    gain = covariance @ design.T @ inverse
    evidence = -0.5 * (residual @ inverse @ residual + total.logdet() + len(total) * math.log(math.tau))
    return (
        evidence,
        mean + gain @ residual,
        covariance - gain @ design @ covariance,
        inverse @ residual,
        inverse,
    )


def flat_offset_gp(covariance, observed, values, noise):
    """A GP plus an unknown constant, seen at the first `observed` of its points.

    Gives the evidence of the other values given the first, and the posterior mean and covariance of all points.
    """
    total = covariance[:observed, :observed] + noise * torch.eye(observed)
    contrasts = torch.eye(observed)[1:] - torch.eye(observed)[:1]
    differences = torch.distributions.MultivariateNormal(
        torch.zeros(observed - 1), contrasts @ total @ contrasts.T, validate_args=False
    )
    inverse, cross = total.inverse(), covariance[:, :observed]
    offset = inverse.sum(0) @ values / inverse.sum()
    left_over = 1 - cross @ inverse.sum(1)
    mean = offset + cross @ inverse @ (values - offset)
    posterior = covariance - cross @ inverse @ cross.T + left_over.outer(left_over) / inverse.sum()
    return differences.log_prob(contrasts @ values), mean, posterior
