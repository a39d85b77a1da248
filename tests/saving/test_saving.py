"""Models come back whole from a file, and no other file loads."""

import inspect
import json
import pickle
import zipfile
from pathlib import Path

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch import constraints, priors

import gplie
from gplie import kernels, likelihoods
from gplie.models import Intensity, LieGP
from gplie.saving import archive

from ..paths import GROUPS, evidence, lie_gp, observe, simulate, travelling

SO3, SE3 = gplie.SO3(), gplie.SE3()
FIXTURE = Path(__file__).parent / "fixtures" / "version1.gplie"


def small(group=SO3, kernel=None, **options):
    times = torch.arange(10) / 5
    return lie_gp(
        group, times, observe(group, simulate(group, travelling(), times)[0], 0.01), kernel, **options
    )


def plain(value):
    if isinstance(value, torch.Tensor):
        return type(value), value.dtype, value.requires_grad, value.shape, value.detach().numpy().tobytes()
    return [plain(part) for part in value] if isinstance(value, list | tuple) else value


def contents(model):
    """Every tensor, setting and prior, read with none of the saving code."""
    found = {"state": plain(list(model.state_dict(keep_vars=True).items())), "like": model._like.dtype}
    for name, module in model.named_modules():
        simple = bool | int | float | str | torch.Size | gplie.Group | list
        own = {
            key: value for key, value in vars(module).items() if isinstance(value, simple) and key[0] != "_"
        }
        # GPyTorch's constraints share one Softplus, so its name depends on which of them are copies.
        if not isinstance(module, torch.nn.Softplus):
            found[name] = type(module), own, getattr(module, "batch_shape", None)
    found["priors"] = {
        name: prior.log_prob(closure(module)).tolist()
        for name, module, prior, closure, _ in model.named_priors()
    }
    found["values"] = {
        name: constraint.transform(raw).tolist()
        for name, raw, constraint in model.named_parameters_and_constraints()
        if constraint is not None
    }
    found["state"].sort(key=lambda item: item[0])
    return found | {
        "rows": plain([[(own.times, own.readings, own.initial_path) for own in model.sensors], model.clock])
    }


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gplie"


@pytest.fixture
def round_trip(path):
    def run(model, **options):
        with torch.no_grad():
            for parameter in model.parameters():
                parameter += 0.1 * torch.randn_like(parameter)
        gplie.save(model, path, **options)
        torch.set_default_dtype(torch.float32)
        loaded = gplie.load(path, **options)
        torch.set_default_dtype(torch.float64)
        assert contents(loaded) == contents(model)
        return loaded

    return run


@pytest.mark.parametrize("group", GROUPS, ids=repr)
def test_groups(round_trip, group):
    round_trip(small(group, prior_group=group.decoupled))


def test_every_kernel_with_priors_constraints_and_settings(round_trip):
    def tensor(value):
        return torch.tensor([value])

    axes = torch.Size([3])
    matern = kernels.MaternKernel(
        0.5,
        batch_shape=axes,
        lengthscale_prior=priors.LogNormalPrior(0.1, 0.7),
        lengthscale_constraint=constraints.Interval(0.1, 3.3, initial_value=1.0),
    )
    logarithmic = constraints.GreaterThan(1e-3, transform=torch.exp, inv_transform=torch.log)
    parts = [
        kernels.IntegratedKernel(
            kernels.ScaleKernel(matern, priors.SmoothedBoxPrior(0.1, 2.0, 0.3), logarithmic), -2.0, 0.5
        ),
        kernels.BrownianKernel(origin=-1.0, initial_variance=2.0, active_dims=[0]),
        kernels.ConstantKernel(
            constant_prior=priors.HalfCauchyPrior(2.0), constant_constraint=constraints.LessThan(9)
        )
        * kernels.CosineKernel(period_length_prior=priors.GammaPrior(2.0, 3.0)),
        kernels.OscillatorKernel(
            priors.HalfNormalPrior(3.0),
            quality_factor_prior=priors.NormalPrior(0.0, 2.0, transform=torch.log),
        ),
        kernels.PeriodicKernel(tolerance=1e-2, period_length_prior=priors.UniformPrior(0.0, 5.0)),
        kernels.RBFKernel(tolerance=1e-2, lengthscale_prior=priors.HorseshoePrior(0.4)),
        kernels.LinearKernel(variance_prior=priors.GammaPrior(2.0, 3.0)),
        kernels.SpectralMixtureKernel(num_mixtures=1, tolerance=1e-1),
        matern,
    ]
    matern.register_prior(
        "on_raw", priors.MultivariateNormalPrior(tensor(0.2), tensor([2.0])), "raw_lengthscale"
    )
    parts[4].raw_period_length.requires_grad_(False)
    parts[5].raw_lengthscale = parts[4].raw_lengthscale
    model = small(kernel=kernels.AdditiveKernel(*parts))
    used = {type(module).__name__ for module in model.modules()}
    not_on_a_group = {"IndexKernel", "LCMKernel", "MultitaskKernel", "StateSpaceKernel"}
    assert {name for name in kernels.__all__ if name.endswith("Kernel")} - used == not_on_a_group
    loaded = round_trip(model).covar_module.kernels
    assert (
        loaded[0].base_kernel.base_kernel is loaded[-1]
        and loaded[5].raw_lengthscale is loaded[4].raw_lengthscale
    )
    loaded[2].kernels[1].sample_from_prior("period_length_prior")


class Tuning(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.randn(2))

    def forward(self, poses):
        return (self.gain * poses[..., :1].cos()).exp()


@pytest.mark.parametrize(
    "name",
    sorted(
        set(likelihoods.__all__)
        - {"BodyState", "LieLikelihood", "PoseLikelihood", "ResidualLikelihood", "Site"}
    ),
)
def test_every_likelihood(round_trip, name):
    kind, group = getattr(likelihoods, name), gplie.Circle() if "Mises" in name else SE3
    options = {
        "point": torch.nn.Parameter(torch.randn(3)),
        "beacon": torch.randn(3),
        "wander": kernels.MaternKernel(0.5),
        "direction": [0.0, 0.6, 0.8],
        "fixed_in": "world" if "Point" in name else "body",
        "covariance": torch.diag_embed(torch.rand(4, 6) + 0.1),
        "tuning": Tuning(),
        "bin_width": torch.rand(4) + 0.1,
        "axes": (0, 5),
        "noise_prior": priors.GammaPrior(2.0, 3.0),
        "batch_shape": (2,),
    }
    declared = inspect.signature(kind).parameters
    sensor = kind(group, **{key: options[key] for key in options if key in declared})
    model = small(group)
    is_pose = isinstance(sensor, likelihoods.PoseLikelihood)
    model.add_sensor(
        torch.rand(4), model.train_targets[:4] if is_pose else torch.ones(4, sensor.width), sensor
    )
    round_trip(model, supplied={"tuning": options["tuning"]})


def everything():
    group, times = SE3, torch.arange(30) / 10
    poses = observe(group, simulate(group, travelling(), times)[0], 0.01)
    poses[7] = torch.nan
    dates = pd.Timestamp("2024-05-01 12:00:00.000000001") + pd.to_timedelta(100 * np.arange(30), "ms")
    kernel = travelling(batch=(6,))
    kernel.base_kernel.register_prior("outputscale_prior", priors.GammaPrior(2.0, 1.0), "outputscale")
    likelihood = likelihoods.ContaminatedLikelihood(group)
    likelihood.noise = 1e-4
    model = LieGP(dates, poses, likelihood, kernel, mean_velocity=True, initial_path=poses)
    model.add_sensor(dates[::5], torch.randn(6, 3), likelihoods.GyroscopeLikelihood(group))
    model.intensity = Intensity(torch.tensor([0.0, 3.0]), torch.tensor([[0.3], [-0.2]]))
    model.fit_report = {"outliers": [3, (1, 2)], "kernels": {"a": -np.inf}, 4: None}
    return model.eval(), dates[[3, 7, 29]] + pd.Timedelta("30ms")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_whole_model_predicts_the_same(round_trip, dtype):
    model, query = everything()
    model.to(dtype).likelihood.train()
    loaded = round_trip(model)
    assert loaded.fit_report == model.fit_report
    assert torch.equal(loaded.predict(query).mean, model.predict(query).mean)
    assert torch.equal(loaded.predict(query).covariance, model.predict(query).covariance)
    assert torch.equal(evidence(loaded), evidence(model))


def test_a_fitted_and_updated_batch(round_trip):
    times = torch.arange(40) / 10
    poses = observe(SO3, simulate(SO3, travelling(), times, (2,))[0], 0.01)
    model = gplie.fit(times[:-1], poses[:, :-1], SO3, kernel=travelling())
    model.update(times[-1], poses[:, -1])
    loaded = round_trip(model)
    assert loaded.train_targets.shape == (2, 40, 4) and repr(loaded.fit_report) == repr(model.fit_report)
    assert str(loaded.summary()) == str(model.summary())


def test_a_changing_level_of_noise_is_saved(round_trip):
    model = small()
    model.noise_intensity = Intensity(torch.tensor([0.0, 1.0, 2.0]), torch.randn(3, 3))
    assert round_trip(model).noise_intensity is not None


def test_companions_share_a_file(path):
    turns, moves = small(), small(gplie.Euclidean(3))
    gplie.save(turns, path, companions={"moves": moves})
    assert contents(gplie.load(path)) == contents(turns)
    assert contents(gplie.load(path, companion="moves")) == contents(moves)
    with pytest.raises(ValueError, match="no model of 'moves'"):
        gplie.load(FIXTURE, companion="moves")


def test_the_file_of_version_one_still_loads():
    model, expected = gplie.load(FIXTURE), json.loads(FIXTURE.with_suffix(".json").read_text())
    posterior = model.predict(pd.to_datetime(expected["times"]))
    assert np.allclose(posterior.mean, expected["mean"], atol=1e-5)
    assert np.allclose(posterior.stddev, expected["stddev"], rtol=1e-3)


def test_your_own_code_is_named_and_supplied(round_trip, path):
    class Mine(kernels.MaternKernel):
        pass

    def closure(module):
        return module.noise.sqrt()

    model = small(kernel=Mine(1.5))
    model.likelihood.register_prior("std_prior", priors.NormalPrior(0.0, 1.0), closure)
    with pytest.raises(ValueError, match=r"model\.covar_module is a Mine.*supplied="):
        gplie.save(model, path)
    with pytest.raises(ValueError, match=r"closure of model\.likelihood\.std_prior"):
        gplie.save(model, path, supplied={"kernel": model.covar_module})
    assert not list(path.parent.iterdir())
    round_trip(model, supplied={"kernel": model.covar_module, "std": closure})
    with pytest.raises(ValueError, match="supplied={'std'"):
        gplie.load(path)
    fresh = Mine(1.5)
    loaded = gplie.load(path, supplied={"kernel": fresh, "std": closure})
    assert loaded.covar_module.lengthscale == model.covar_module.lengthscale != fresh.lengthscale


def test_what_would_be_lost_is_refused(path):
    model = small()
    model.covar_module.register_parameter("extra", torch.nn.Parameter(torch.zeros(1)))
    with pytest.raises(ValueError, match="would not load again.*extra"):
        gplie.save(model, path)
    with pytest.raises(TypeError, match="takes a LieGP"):
        gplie.save(gpytorch.means.ZeroMean(), path)


def rewritten(path, change):
    with zipfile.ZipFile(FIXTURE) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            data = source.read(name)
            target.writestr(name, change(data.decode()) if name == "gplie.json" else data)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 3', "version 3.*Upgrade"),
        ('"MaternKernel"', '"NewKernel"', "'NewKernel', which this version"),
        ('"<f8"', '"|O"', "damaged"),
        ('{"size": [6]}', '{"size": [600000, 600000]}', "damaged"),
        ('"nu": 0.5', '"nu": 0.7', "damaged.*half-integer"),
    ],
)
def test_changed_headers(path, old, new, message):
    rewritten(path, lambda header: header.replace(old, new))
    with pytest.raises(ValueError, match=message):
        gplie.load(path)


def test_foreign_and_oversized_files(path, monkeypatch):
    writers = (
        lambda: path.write_bytes(b""),
        lambda: path.write_bytes(pickle.dumps({})),
        lambda: path.write_text("0 1 2 3 0 0 0 1\n"),
        lambda: torch.save({"a": torch.ones(3)}, path),
    )
    for write in writers:
        write()
        with pytest.raises(ValueError, match="is not a gplie model"):
            gplie.load(path)
    before = path.read_bytes()
    monkeypatch.setattr(archive, "MOST_BYTES", 100)
    with pytest.raises(ValueError, match="too large"):
        gplie.load(FIXTURE)
    with pytest.raises(ValueError, match="too large"):
        gplie.save(small(), path)
    assert path.read_bytes() == before


def test_damage_is_an_error_or_changes_nothing(path):
    data, expected, random = FIXTURE.read_bytes(), contents(gplie.load(FIXTURE)), np.random.default_rng(0)
    for trial, place in enumerate(random.integers(len(data), size=150)):
        path.write_bytes(data[:place] + (bytes([data[place] ^ 16]) + data[place + 1 :]) * (trial % 3 > 0))
        try:
            assert contents(gplie.load(path)) == expected
        except ValueError as error:
            assert str(path) in str(error)
