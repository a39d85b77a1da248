"""SciPy objects, matrices and pandas in and out of the model."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.spatial.transform import RigidTransform, Rotation

import gplie

from ..paths import evidence, lie_gp, travelling

SO3, SE2, SE3 = gplie.SO3(), gplie.SE2(), gplie.SE3()
TIMES, QUERY = np.arange(12) / 4, np.array([0.6, 2.9, 0.1])
DATES = pd.date_range("2024-03-31 00:59:59", periods=12, freq="250ms", tz="Europe/London")
_RANDOM = np.random.default_rng(0)
TURNS = Rotation.from_rotvec(np.cumsum(_RANDOM.normal(0.1, 0.03, (12, 3)), 0))
PLACES = np.cumsum(_RANDOM.normal(0.2, 0.03, (12, 3)), 0)
MOTIONS = RigidTransform.from_components(PLACES, TURNS)
YAW = TURNS.as_rotvec()[:, 2]
PLAIN = {SO3: TURNS.as_quat(), SE3: np.c_[PLACES, TURNS.as_quat()], SE2: np.c_[PLACES[:, :2], YAW]}
FRAME = pd.DataFrame(PLAIN[SE3], DATES, ["x", "y", "z", "qx", "qy", "qz", "qw"])
SHUFFLED = FRAME[["qw", "qx", "qy", "qz", "z", "y", "x"]].assign(label="a")
PLANAR = RigidTransform.from_components(PLACES, Rotation.from_rotvec(YAW[:, None] * [0, 0, 1])).as_matrix()
FORMS = {
    "Rotation": (SO3, TURNS),
    "list of Rotations": (SO3, list(TURNS)),
    "3x3": (SO3, TURNS.as_matrix()),
    "Euler frame": (
        SO3,
        pd.DataFrame(TURNS.as_euler("ZYX", True), columns=["yaw [deg]", "pitch [deg]", "roll [deg]"]),
    ),
    "RigidTransform": (SE3, MOTIONS),
    "4x4": (SE3, torch.tensor(MOTIONS.as_matrix())),
    "3x4": (SE3, MOTIONS.as_matrix()[:, :3]),
    "frame": (SE3, SHUFFLED),
    "planar 3x3": (SE2, PLANAR[:, [0, 1, 3]][:, :, [0, 1, 3]]),
    "planar frame": (SE2, pd.DataFrame({"heading": YAW, "y": PLACES[:, 1], "x": PLACES[:, 0]})),
}


def assert_same(group, model, expected, query=QUERY):
    assert group.difference(model.predict(query).mean, expected.predict(QUERY).mean).abs().max() < 1e-6


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_model_of_the_plain_array(form):
    group, poses = FORMS[form]
    expected = lie_gp(group, TIMES, PLAIN[group])
    assert_same(group, lie_gp(group, TIMES, poses), expected)
    posterior = expected.predict(TIMES, observation_noise=True)
    assert torch.allclose(posterior.marginal_log_prob(poses), posterior.marginal_log_prob(PLAIN[group]))

    rows = poses.iloc if isinstance(poses, pd.DataFrame) else poses
    grown = lie_gp(group, TIMES[:-1], rows[:-1])
    grown.update(TIMES[-1], rows[11])
    assert_same(group, grown, expected)

    padded = lie_gp(group, *gplie.pad([TIMES, TIMES[:7]], [poses, rows[:7]]))
    short = lie_gp(group, TIMES[:7], PLAIN[group][:7])
    assert torch.allclose(evidence(padded), torch.stack([evidence(expected), evidence(short)]), atol=1e-5)


def test_fit_takes_objects():
    def fit(times, poses):
        return gplie.fit(times, poses, SE3, kernel=travelling(), prior_group=SE3)

    expected = fit(TIMES, PLAIN[SE3])
    for poses in (MOTIONS, MOTIONS.as_matrix()):
        assert_same(SE3, fit(TIMES, poses), expected)
    assert_same(SE3, fit(DATES, SHUFFLED), expected, DATES[0] + pd.to_timedelta(QUERY, "s"))
    with pytest.raises(ValueError, match="in which order the quaternion is"):
        fit(TIMES, pd.DataFrame(PLAIN[SE3]))


def test_three_planar_poses_are_not_taken_for_a_matrix():
    assert torch.equal(lie_gp(SE2, TIMES[:3], np.eye(3)).train_targets, torch.eye(3))


def test_flat_groups_take_unnamed_columns_and_series():
    frame = pd.DataFrame({"a": YAW, "b": -YAW})
    assert np.array_equal(lie_gp(gplie.Torus(2), TIMES, frame).train_targets, frame)
    degrees = pd.Series(np.degrees(YAW), DATES, name="heading (deg)")
    assert np.allclose(lie_gp(gplie.Circle(), DATES, degrees).train_targets[:, 0], YAW)


@pytest.mark.parametrize(
    ("group", "poses", "message"),
    [
        (SO3, pd.DataFrame(PLAIN[SO3]), "in which order the quaternion is"),
        (SO3, pd.DataFrame(PLAIN[SO3], columns=["q0", "q1", "q2", "q3"]), "order cannot be told"),
        (SE3, FRAME.drop(columns="qw"), "not qw"),
        (SO3, FRAME, r"elements of SE3\(\), not of SO3"),
        (SE3, TURNS, r"SO3\(\), not of SE3"),
        (SO3, TURNS.as_matrix() * np.where(TIMES == 1, -1, 1)[:, None, None], r"\[4\].*reflection"),
        (gplie.Euclidean(1), pd.DataFrame({"name": list("abcdefghijkl")}), "not numbers"),
    ],
)
def test_doubtful_objects_are_refused(group, poses, message):
    with pytest.raises(ValueError, match=message):
        lie_gp(group, TIMES, poses)


def test_matrices_keep_their_dtype_and_gradient():
    matrices = torch.tensor(TURNS.as_matrix(), dtype=torch.float32, requires_grad=True)
    posterior = lie_gp(SO3, TIMES, matrices).eval()(TIMES + 0.1)
    assert posterior.mean.dtype == torch.float32
    posterior.marginal_log_prob(matrices).sum().backward()
    assert matrices.grad.any()


def test_the_way_back():
    asked = DATES[[5, 2, 9]] + pd.Timedelta("10ms")
    posterior = lie_gp(SE3, DATES, FRAME).predict(asked)
    table = posterior.to_dataframe(velocity=True)
    assert table.index.equals(asked) and table.index.tz == asked.tz
    assert np.array_equal(table[FRAME.columns], posterior.mean)
    assert np.array_equal(table.filter(regex="^std_(?!vel)"), posterior.stddev)
    assert np.array_equal(table.filter(regex="^vel"), posterior.velocity)
    assert np.allclose(posterior.to_scipy().as_matrix(), posterior.to_matrix())


def test_a_table_is_indexed_as_it_was_asked_for():
    stamps = 1_700_000_000_000_000_001 + (TIMES * 1e9).astype(np.int64)
    asked = torch.tensor(stamps[:3])
    posterior = lie_gp(SO3, stamps, np.stack([PLAIN[SO3]] * 2), time_unit="ns").predict(asked)
    asked.zero_()
    assert posterior.to_dataframe().index.tolist() == [(k, t) for k in (0, 1) for t in stamps[:3]]
    assert lie_gp(SO3, TIMES, TURNS).predict(0.3).to_dataframe().index.tolist() == [0.3]


def test_a_product_reads_its_own_table():
    group = gplie.Product(SO3, gplie.Circle(), SO3)
    table = lie_gp(group, TIMES, np.c_[PLAIN[SO3], YAW, TURNS.inv().as_quat()]).predict(TIMES).to_dataframe()
    again = lie_gp(group, table.index, table[table.columns[::-1]])
    assert np.allclose(again.train_targets, table.iloc[:, :9])
