"""Scores `gplie.fit` with no options against tuned peers, on real recordings and on simulations.

GPLIE_DATA=folder python benchmarks/accuracy.py [protocol] [forecasts] [outliers] [coverage] [trackers] [simulations]
"""

import argparse
import json
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from peers import gtsam_smooth
from scipy.interpolate import make_smoothing_spline
from scipy.ndimage import gaussian_filter1d
from scipy.optimize import minimize
from scipy.spatial.transform import Rotation, Slerp
from scipy.stats import chi2

import gplie
from gplie.kernels import BrownianKernel, IntegratedKernel, MaternKernel, ScaleKernel

SO3, SE3 = gplie.SO3(), gplie.SE3()
NOISE = 0.02
HISTORY, ORIGINS = 400, 24
SUBSTEPS = 64
SIMULATED_GROUPS = [SO3, SE3, gplie.SE2(), gplie.Circle(), gplie.Euclidean(2), gplie.S3(), gplie.Torus(2)]
#: Each recording's file, and the rate to which it is thinned.
RECORDINGS = {
    "BROAD fast": ("broad/07_optical.csv", 30),
    "TUM fr1_xyz": ("tum_rgbd/freiburg1_xyz-groundtruth.txt", 20),
    "TUM fr2_desk": ("tum_rgbd/fr2_desk_groundtruth.txt", 30),
    "EuRoC V102": ("euroc/V102_groundtruth.csv", 20),
    "TUM VI room1": ("tum_vi/dataset-room1_512_16.csv", 30),
    "UZH-FPV": ("uzh_fpv/indoor_45_14_snapdragon_with_gt.txt", 20),
    "RepoIMU": ("repoimu/TStick_Test06_Trial1.csv", 20),
}


#: Each tracker's output, and the ground truth.
TRACKERS = {
    "RGBD-SLAM, TUM fr1_xyz": (
        "tum_rgbd/freiburg1_xyz-rgbdslam.txt",
        "tum_rgbd/freiburg1_xyz-groundtruth.txt",
    ),
    "EuRoC V102": ("euroc/V102.txt", "euroc/V102_groundtruth.csv"),
    "ORB-SLAM, KITTI 00": ("kitti/KITTI_00_ORB.txt", "kitti/KITTI_00_gt.txt"),
}


def read(file):
    folder = Path(os.environ["GPLIE_DATA"])
    # KITTI keeps a sequence's times in a file of their own.
    times = folder / "kitti/KITTI_00_gt_times.txt" if file.startswith("kitti") else None
    return gplie.io.read_trajectory(folder / file, times=times)


class Trial(NamedTuple):
    """Noisy poses, and the untouched ones between them and in the gaps."""

    group: gplie.Group
    times: torch.Tensor
    poses: torch.Tensor
    queries: torch.Tensor
    truth: torch.Tensor
    in_gap: torch.Tensor

    @classmethod
    def of(cls, name, seed=0):
        """The first 60 s. Each further seed draws other noise, and starts 1.3 s later."""
        file, rate = RECORDINGS[name]
        track = read(file)
        times = track.times - track.times[0] - 1.3 * seed
        is_used = (times >= 0) & (times < 60) & (times.diff(prepend=times[:1] - 1) > 0)
        times, truth = times[is_used], track.poses[is_used]
        stride = round(1 / rate / float(times.diff().median()))
        place, in_gap = torch.arange(len(times)) % stride, times % 5 >= 4.5
        seen = (place == 0) & ~in_gap
        asked = (place == stride // 2) & (times > times[seen][0]) & (times < times[seen][-1])
        generator = torch.Generator().manual_seed(seed)
        noise = NOISE * torch.randn(int(seen.sum()), track.group.dim, generator=generator)
        poses = track.group.retract(truth[seen], noise)
        return cls(track.group, times[seen], poses, times[asked], truth[asked], in_gap[asked])

    def score(self, mean, covariance=None):
        """Root-mean-square errors in degrees and centimetres, and NEES per axis."""
        error = self.group.difference(mean, self.truth)
        squares = {"rotation": SO3.difference(mean[:, -4:], self.truth[:, -4:]).rad2deg().square().sum(-1)}
        if self.group == SE3:
            squares["position"] = (100 * (mean - self.truth)[:, :3]).square().sum(-1)
        scores = {}
        for where, rows in (("between", ~self.in_gap), ("gaps", self.in_gap)):
            scores |= {f"{part} {where}": float(own[rows].mean().sqrt()) for part, own in squares.items()}
            if covariance is not None:
                scaled = torch.linalg.solve(covariance[rows], error[rows])
                scores[f"NEES {where}"] = float((scaled * error[rows]).mean())
        return scores

    def score_fit(self):
        model = gplie.fit(self.times, self.poses, self.group, progress=False)
        posterior = model.predict(self.queries)
        return model, self.score(posterior.mean, posterior.covariance)


def spline(trial):
    """SciPy's smoothing spline, with its penalty from generalised cross-validation, on each column."""
    columns = trial.group.align_signs(trial.poses).T.numpy()
    fitted = [make_smoothing_spline(trial.times.numpy(), column)(trial.queries.numpy()) for column in columns]
    return trial.group.normalize(torch.tensor(np.stack(fitted, -1)))


def tune_gtsam(times, poses, start=(0.02, 0.02, 1.0, 1.0)):
    """The noise and the acceleration density, of rotation and of translation, with the best Laplace evidence."""
    steps = np.diff(times)

    def loss(logs):
        noise, density = np.exp(logs).repeat(3).reshape(2, 6)
        try:
            graph, values, _ = gtsam_smooth(times, poses, noise, density)
            information = graph.linearize(values).eliminateSequential().logDeterminant()
        except RuntimeError:
            return np.inf
        normaliser = len(times) * np.log(noise).sum() + len(steps) * np.log(density).sum()
        return graph.error(values) + information + normaliser

    first = np.log(start)
    simplex = np.vstack([first, first + np.diag([0.3, 0.3, 1.0, 1.0])])
    options = {"initial_simplex": simplex, "xatol": 0.05, "fatol": 0.1}
    return np.exp(minimize(loss, first, method="Nelder-Mead", options=options).x).repeat(3).reshape(2, 6)


def gtsam_prior(trial):
    """GTSAM's white-noise-on-acceleration prior, tuned, and read between states by its own interpolation."""
    import gtsam

    times, poses = trial.times.numpy(), trial.poses.numpy()
    if trial.group == SO3:
        # GTSAM has the prior for whole poses only. Positions that are pure noise leave the rotation alone.
        poses = np.hstack([NOISE * np.random.default_rng(0).standard_normal((len(poses), 3)), poses])
    _, values, states = gtsam_smooth(times, poses, *tune_gtsam(times, poses))
    found = []
    for query in trial.queries.tolist():
        k = int(np.searchsorted(times, query))
        (start, end), step = (
            (values.atPose3(state.pose) for state in states[k - 1 : k + 1]),
            times[k] - times[k - 1],
        )
        first, last = (values.atVector(state.velocity) for state in states[k - 1 : k + 1])
        # The prior's mean between two states is the Hermite cubic in the first one's tangent space.
        move, s = gtsam.Pose3.Logmap(start.between(end)), (query - times[k - 1]) / step
        last = np.linalg.solve(gtsam.Pose3.ExpmapDerivative(move), last)
        tangent = s * s * (3 - 2 * s) * move + step * s * (1 - s) * ((1 - s) * first - s * last)
        pose = start.compose(gtsam.Pose3.Expmap(tangent))
        found.append([*pose.translation(), *Rotation.from_matrix(pose.rotation().matrix()).as_quat()])
    return torch.tensor(found)[:, -trial.group.width :]


def peer_scores(name, seed, cache):
    path = cache and cache / f"{name} {seed}.json"
    if path and path.exists():
        return json.loads(path.read_text())
    trial = Trial.of(name, seed)
    scores = {peer.__name__: trial.score(peer(trial)) for peer in (spline, gtsam_prior)}
    if path:
        path.write_text(json.dumps(scores))
    return scores


def protocol(options):
    """Our error over the better peer's, and our NEES. Seeds are pooled by their mean squares."""
    rows = {}
    for name in RECORDINGS:
        seeds = range(options.seeds)
        ours = pd.DataFrame([Trial.of(name, seed).score_fit()[1] for seed in seeds])
        peers = [peer_scores(name, seed, options.cache) for seed in seeds]
        squares = [(pd.DataFrame([own[peer] for own in peers]) ** 2).mean() for peer in peers[0]]
        ratios = ((ours**2).mean() / pd.concat(squares, axis=1).min(axis=1)).dropna() ** 0.5
        rows[name] = pd.concat([ratios, ours.filter(like="NEES").mean()])
    table = pd.DataFrame(rows).T
    table.loc["geometric mean"] = np.exp(np.log(table).mean())
    return table


def forecasts(options):
    """Position error in metres. Each forecast has its own fit to the 40 s before it, all in one batch."""
    rows = {}
    for name, file, seconds in (
        ("KITTI 00", "kitti/KITTI_00_gt.txt", 2),
        ("Plaza2", "plaza/Plaza2_GT.csv", 3),
    ):
        track = read(file)
        ahead, plane = (
            round(seconds / float(track.times.diff().median())),
            gplie.Euclidean(track.group.point_dim),
        )
        origins = torch.linspace(HISTORY, len(track.times) - ahead - 1, ORIGINS).long()[:, None]
        past = origins + torch.arange(1 - HISTORY, 1)
        times, poses = track.times[past], track.poses[past]
        models = {"gplie.fit": gplie.fit(times, poses, track.group, progress=False)}
        for label, kernel in euclidean_kernels(plane.dim).items():
            models[label] = gplie.fit(times, poses[..., : plane.dim], plane, kernel=kernel, progress=False)
        errors = {}
        for label, model in models.items():
            miss = model.predict(track.times[origins + ahead]).mean[..., : plane.dim]
            miss = miss - track.poses[origins + ahead, : plane.dim]
            errors[label] = float(miss.square().sum(-1).mean().sqrt())
        ours, best = errors.pop("gplie.fit"), min(errors, key=errors.get)
        rows[name] = {
            "ours": ours,
            "Euclidean": errors[best],
            "ratio": ours / errors[best],
            "its prior": best,
        }
    return pd.DataFrame(rows).T.infer_objects()


def euclidean_kernels(dim):
    axes = torch.Size([dim])
    bases = {f"Matérn {nu}": MaternKernel(nu, batch_shape=axes) for nu in (0.5, 1.5, 2.5)}
    bases["Brownian"] = BrownianKernel()
    velocities = {f"{name} velocity": ScaleKernel(base, batch_shape=axes) for name, base in bases.items()}
    return {"automatic": None} | {name: IntegratedKernel(kernel) for name, kernel in velocities.items()}


def contaminate(group, poses, generator, share=0.03):
    """The poses with some replaced by uniform rotations, anywhere in the box of the positions, and those rows."""
    rows = torch.randperm(len(poses), generator=generator)[: round(share * len(poses))].sort().values
    low, high = poses.aminmax(dim=0)
    wild = low + (high - low) * torch.rand(len(rows), group.width, generator=generator)
    wild[:, -4:] = torch.randn(len(rows), 4, generator=generator)
    return poses.index_put((rows,), group.normalize(wild)), rows.tolist()


def outliers(options):
    """The error with 3% of the poses random, over that with none. Then RepoIMU's jumps at 87.69 and 89.46 s."""
    table = {}
    for name in RECORDINGS:
        trial = Trial.of(name)
        poses, rows = contaminate(trial.group, trial.poses, torch.Generator().manual_seed(1))
        model, scores = trial._replace(poses=poses).score_fit()
        found = set(model.summary().outliers)
        ratios = (pd.Series(scores) / pd.Series(trial.score_fit()[1])).filter(regex="rotation|position")
        table[name] = {
            **ratios,
            "wild": len(rows),
            "missed": len(set(rows) - found),
            "false": len(found - set(rows)),
        }
    track = read(RECORDINGS["RepoIMU"][0])
    summary = gplie.fit(track.times, track.poses, track.group, progress=False).summary()
    for name, rows in (("Outliers", summary.outliers), ("Jumps", summary.jumps)):
        print(name, "in RepoIMU as recorded, in seconds:", track.times[rows].numpy().round(2).tolist())
    return pd.DataFrame(table).T


def coverage(options):
    """The share of held-out poses in their 95% regions, on recordings with no noise added."""
    table = {}
    for name, (file, rate) in (RECORDINGS | {"KITTI 00": ("kitti/KITTI_00_gt.txt", 10)}).items():
        track = read(file)
        rows = slice(None, None, max(round(1 / rate / float(track.times.diff().median())), 1))
        scores = gplie.compare(
            track.times[rows], track.poses[rows], track.group, priors="automatic", progress=False
        )
        table[name] = scores.filter(regex="coverage$").iloc[0]
    return pd.DataFrame(table).T


def frame_to_frame(poses, truth):
    """The root-mean-square error of the moves between neighbours, in position and in rotation."""
    error = SE3.between(SE3.between(truth[:-1], truth[1:]), SE3.between(poses[:-1], poses[1:]))
    return np.array([part.square().sum(1).mean().sqrt() for part in (error[:, :3], SO3.log(error[:, 3:]))])


def aligned(truth, poses):
    """The truth after the rigid motion that brings its positions closest to those of the poses."""
    own, other = (part[:, :3].numpy() for part in (truth, poses))
    centres = own.mean(0), other.mean(0)
    turn = Rotation.align_vectors(other - centres[1], own - centres[0])[0]
    return SE3.compose(torch.tensor([*(centres[1] - turn.apply(centres[0])), *turn.as_quat()]), truth)


def trackers(options):
    """Frame-to-frame error on 800 poses of SLAM output, over that of a Gaussian filter tuned on the truth."""
    table = {}
    for name, files in TRACKERS.items():
        track, ground = map(read, files)
        rows = ((track.times >= ground.times[0]) & (track.times <= ground.times[-1])).nonzero()[:800, 0]
        times, poses = track.times[rows], SE3.align_signs(track.poses[rows])
        positions = np.stack([np.interp(times, ground.times, column) for column in ground.poses.T[:3]], 1)
        rotations = Slerp(ground.times, Rotation.from_quat(ground.poses[:, 3:]))(times).as_quat()
        truth = torch.tensor(np.hstack([positions, rotations]))
        filtered = (
            gaussian_filter1d(poses, width, axis=0, mode="nearest") for width in np.arange(0.25, 4, 0.25)
        )
        best = np.min([frame_to_frame(SE3.normalize(torch.tensor(own)), truth) for own in filtered], 0)
        posterior = gplie.fit(times, poses, SE3, progress=False).predict(times)
        error = SE3.difference(posterior.mean, aligned(truth, poses))
        distances = (torch.linalg.solve(posterior.covariance, error) * error).sum(-1)
        table[name] = [
            *frame_to_frame(posterior.mean, truth) / best,
            (distances.numpy() < chi2.ppf(0.95, 6)).mean(),
        ]
    return pd.DataFrame(table, ["position", "rotation", "aligned truth in the 95% regions"]).T


def simulated(seed):
    """One random motion: a sum of sines in the velocity, at times with a steady spin, jitter or a gap."""
    random = np.random.default_rng(seed)
    group = SIMULATED_GROUPS[seed % len(SIMULATED_GROUPS)]
    count, rate, noise, pace = np.exp(
        random.uniform(np.log([5, 1, 1e-6, 0.01]), np.log([5000, 1000, 0.3, 0.3]))
    )
    steps = 1 + random.choice([0, 0.5]) * random.uniform(-1, 1, round(count))
    steps[len(steps) // 2] += random.choice([0, 10])
    # In units of a step. A coarser rule would leave the truth with a roughness far above the least noise.
    fine = np.repeat(steps / SUBSTEPS, SUBSTEPS)[:, None]
    rates = pace * random.lognormal(-0.5, 0.7, (4, 1, group.dim))
    angles = rates * (fine.cumsum(0) - fine / 2) + random.uniform(0, 7, (4, 1, group.dim))
    velocity = (np.sin(angles) * np.sinc(rates * fine / (2 * np.pi))).sum(0) * pace * random.uniform(0.1, 0.6)
    velocity += random.choice([0, 0, 0.1]) * random.standard_normal(group.dim)
    truth = group.develop(torch.tensor(velocity * fine))[SUBSTEPS::SUBSTEPS]
    times = torch.tensor(steps.cumsum() / rate)
    poses = group.retract(truth, noise * torch.tensor(random.standard_normal((len(truth), group.dim))))
    return group, times, poses, truth, noise


def simulation(seed):
    group, times, poses, truth, noise = simulated(seed)
    model = gplie.fit(times, poses, group, progress=False)
    posterior = model.predict(times)
    error = group.difference(posterior.mean, truth)
    return {
        "group": repr(group),
        "poses": len(times),
        "noise": noise,
        "least noise found over true": float(model.likelihood.noise.detach().min().sqrt()) / noise,
        "error over noise": float(error.square().mean().sqrt()) / noise,
        "NEES": float((torch.linalg.solve(posterior.covariance, error) * error).mean()),
        "outliers": len(model.fit_report["outliers"]),
    }


def simulations(options):
    table = pd.DataFrame([simulation(seed) for seed in range(200)])
    return table.drop(columns=["group", "noise"]).quantile([0, 0.05, 0.5, 0.95, 1])


if __name__ == "__main__":
    parts = {part.__name__: part for part in (protocol, forecasts, outliers, coverage, trackers, simulations)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"any of {', '.join(parts)}")
    parser.add_argument("--seeds", type=int, default=1, help="repeats of the protocol")
    parser.add_argument("--cache", type=Path, help="a folder that keeps the peers' scores")
    arguments = parser.parse_args()
    torch.set_default_dtype(torch.float64)
    for part in arguments.parts:
        print(f"\n{parts[part].__doc__ or part}\n{parts[part](arguments).round(3).to_string()}", flush=True)
