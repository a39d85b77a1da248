"""Paths drawn from the model's definition, with none of the inference code."""

import torch

import gplie
from gplie.kernels import IntegratedKernel, MaternKernel, ScaleKernel

GROUPS = [
    gplie.Euclidean(2),
    gplie.Circle(),
    gplie.Torus(2),
    gplie.S3(),
    gplie.SO3(),
    gplie.SE2(),
    gplie.SE3(),
    gplie.Product(gplie.SO3(), gplie.Euclidean(1), gplie.SE2()),
]


def matern(nu=1.5, lengthscale=1.0, variance=1.0, batch=()):
    kernel = ScaleKernel(MaternKernel(nu=nu, batch_shape=torch.Size(batch)), batch_shape=torch.Size(batch))
    kernel.base_kernel.lengthscale, kernel.outputscale = lengthscale, variance
    return kernel


def travelling(nu=0.5, lengthscale=1.0, variance=1.0, batch=()):
    return IntegratedKernel(matern(nu, lengthscale, variance, batch))


def lie_gp(group, times, poses, kernel=None, noise=1e-4, **options):
    likelihood = gplie.likelihoods.WrappedGaussianLikelihood(group)
    likelihood.noise = noise
    return gplie.models.LieGP(times, poses, likelihood, kernel or travelling(), **options)


@torch.no_grad()
def simulate(group, kernel, times, batch=(), mean_velocity=0.0):
    """Poses (*batch, N, width) and velocities (*batch, N, dim) at sorted times, one step after another."""
    space = kernel.state_space()
    transition, noise = space.discretise(times.diff())

    def draw(covariance):
        values, vectors = torch.linalg.eigh(covariance)
        return (vectors * values.clamp(min=0).sqrt().unsqueeze(-2)) @ torch.randn(
            *batch, group.dim, space.size, 1
        )

    states = [draw(space.initial)]
    for k in range(len(times) - 1):
        states.append(transition[..., k, :, :] @ states[-1] + draw(noise[..., k, :, :]))
    states, readout = torch.stack(states, -4), space.readout.unsqueeze(-2)
    path = (readout @ states)[..., 0, 0] + mean_velocity * times[:, None]
    poses = [group.exp(torch.randn(*batch, group.dim))]
    for increment in path.diff(dim=-2).unbind(-2):
        poses.append(group.retract(poses[-1], increment))
    return torch.stack(poses, -2), (readout @ space.drift @ states)[..., 0, 0] + mean_velocity


def observe(group, poses, deviation):
    return group.retract(poses, deviation * torch.randn(*poses.shape[:-1], group.dim))


def nees(error, covariance):
    """The squared error in units of the covariance, per axis."""
    return (error.unsqueeze(-2) @ torch.linalg.solve(covariance, error.unsqueeze(-1)))[
        ..., 0, 0
    ] / error.shape[-1]


def evidence(model):
    return model.log_evidence()[0]
