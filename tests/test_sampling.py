"""Sampled paths against exact joint laws."""

import numpy as np
import pytest
import shapely
from mpi4py import MPI
from scipy.linalg import expm
from scipy.stats import kstest, norm

import zakai
from ranks import on_ranks
from zakai.descriptions.meshes.cells import Cells
from zakai.methods.moments import Moments
from zakai.methods.paths import sampling
from zakai.methods.paths.stops import Stops
from zakai.operators.layout import first_layout
from zakai.operators.particles.corners import Corners
from zakai.operators.particles.guided import Guide
from zakai.operators.particles.interpolant import interpolant
from zakai.operators.particles.race import Cloud, race
from zakai.operators.particles.walk import Walker
from zakai.sweeps.problem import Problem
from zakai.sweeps.resolution import first_resolution

COUNT = 6000
TIMES, VALUES = np.array([0.0, 0.3, 0.9, 1.0, 1.8]), np.array([0.4, -0.3, 1.9, 1.2, 0.1])


def agree(sample, mean, covariance):
    """The rows of a sample have this mean and covariance, to within its own error."""
    sd, error = np.sqrt(np.diag(covariance)), 1 / np.sqrt(len(sample))
    assert abs((sample.mean(0) - mean) / sd).max() < 4 * error
    assert abs((np.cov(sample.T) - covariance) / np.outer(sd, sd)).max() < 5.5 * error


def linear_posterior(drift, sigma, noise):
    """The joint law at TIMES of dX = drift·X dt + sigma dB from N(0, I), given VALUES of its first coordinate."""
    d, n = len(drift), len(TIMES)
    joint = np.zeros((n, d, n, d))
    joint[0, :, 0] = np.eye(d)
    for k, gap in enumerate(np.diff(TIMES), 1):
        flow = expm(gap * np.block([[-drift, sigma @ sigma.T], [0 * drift, drift.T]]))
        step = flow[d:, d:].T
        joint[k, :, :k] = np.einsum("ij,jkl->ikl", step, joint[k - 1, :, :k])
        joint[:k, :, k] = joint[k, :, :k].transpose(1, 2, 0)
        joint[k, :, k] = step @ joint[k - 1, :, k - 1] @ step.T + step @ flow[:d, d:]
    joint = joint.reshape(n * d, n * d)
    gain = joint[:, ::d] @ np.linalg.inv(joint[::d, ::d] + noise**2 * np.eye(n))
    return gain @ VALUES, joint - gain @ joint[::d]


def oscillator(count=COUNT, **keys):
    model = zakai.Diffusion([[-6, 6]] * 2, ["y", "-1.5*x - 0.6*y"], [[0], [1.3]], "exp(-(x**2 + y**2)/2)")
    return zakai.smooth(model, zakai.Samples(TIMES, VALUES, "x", 0.7), paths=count, seed=1, **keys).paths.states


def relaxation(noise=0.5, count=COUNT, **keys):
    model = zakai.Diffusion([[-6, 6]], ["-1.7*x"], 1.4, "exp(-x**2/2)")
    return zakai.smooth(model, zakai.Samples(TIMES, VALUES, "x", noise), paths=count, **keys).paths.states[..., 0]


@pytest.mark.parametrize("noise", [0.5, 0.03])
def test_paths_have_the_smoothers_joint_law(noise):
    agree(relaxation(noise), *linear_posterior(np.array([[-1.7]]), np.array([[1.4]]), noise))


def test_singular_noise_on_two_ranks():
    first, second = on_ranks(2, oscillator, 3000)
    assert np.array_equal(first, second)
    agree(first.reshape(3000, -1), *linear_posterior(np.array([[0, 1], [-1.5, -0.6]]), np.array([[0], [1.3]]), 0.7))


def test_the_seed_alone_fixes_the_paths():
    first = relaxation(count=5, seed=3)
    assert np.array_equal(first, relaxation(count=5, seed=3))
    assert not np.isin(first, relaxation(count=5, seed=4)).any()


def test_few_paths_at_a_time_are_unbiased_and_need_not_keep_every_future():
    model = zakai.Diffusion([[-6, 6]], ["-1.7*x"], 1.4, "exp(-x**2/2)")
    problem = Problem(model, zakai.Samples(TIMES, VALUES, "x", 0.5))
    solver = zakai.Solver(cells=24, degree=6)
    resolution = first_resolution(problem, solver)

    def draw(solver, seed):
        sweep = resolution.sweep(problem, solver)
        stops, moments, _ = Stops(sweep), Moments(sweep), list(sweep.forward(keep=True))
        for block in sweep.backward():
            stops.add(block)
            moments.add(block)
        return sampling.follow(stops, resolution.layout, moments.law(), 25, seed).states[..., 0]

    parts = [draw(zakai.Solver(memory=1e-9), seed) for seed in range(12)]
    assert parts[0] == pytest.approx(draw(solver, 0))
    agree(np.concatenate(parts), *linear_posterior(np.array([[-1.7]]), np.array([[1.4]]), 0.5))


def test_an_observed_path():
    times = np.linspace(0, 1, 6)
    model = zakai.Diffusion([[-7, 7]], [0.5], 0.8, zakai.Point([0]))
    states = zakai.smooth(model, zakai.Path(times, 2 * times, "x", 0.5), paths=COUNT).paths.states[:, 1:, 0]
    fine = np.linspace(0, 1, 501)[1:]
    information = np.append(np.ones(499), 0.5) / 500 / 0.25
    precision = np.linalg.inv(0.64 * np.minimum.outer(fine, fine))
    covariance = np.linalg.inv(precision + np.diag(information))
    agree(states, (covariance @ (precision @ (0.5 * fine) + 2 * information))[99::100], covariance[99::100, 99::100])


@pytest.mark.parametrize("end", [1.0, 7.0])
def test_a_bridge_however_unlikely(end):
    times = np.array([0.1, 0.5, 0.97])
    model = zakai.Diffusion([[-4, 11]], [-0.4], 0.8, zakai.Point([0]))
    states = zakai.condition(model, 1, end=[end], times=[*times, 1], paths=COUNT).paths.states[..., 0]
    assert (states[:, 0] == 0).all() and (states[:, -1] == end).all()
    agree(states[:, 1:-1], end * times, 0.64 * (np.minimum.outer(times, times) - np.outer(times, times)))


def test_an_end_region_is_never_missed():
    model = zakai.Diffusion([[-6, 8]], [0], 0.8, zakai.Point([0]))
    ends = zakai.condition(model, 1, terminal="where(x > 3, 0, -inf)", times=[1], paths=COUNT).paths.states[:, -1, 0]
    assert ends.min() > 3
    assert kstest(norm.sf(ends / 0.8) / norm.sf(3 / 0.8), "uniform").pvalue > 1e-3


def test_a_meander_from_beside_the_wall():
    model = zakai.Diffusion([[0, 8]], [0], 1.2, zakai.Point([0.01]), boundary="absorbing")
    states = zakai.condition(model, 1, times=[0.05, 0.5, 1], paths=COUNT).paths.states[..., 0]
    assert states.min() > 0
    assert kstest(states[:, -1] / 1.2, "rayleigh").pvalue > 1e-3


def test_noise_that_depends_on_the_state():
    model = zakai.Diffusion([[0.02, 14]], ["0.3*x"], "0.5*x", zakai.Point([1]), boundary="reflecting")
    logs = np.log(zakai.condition(model, 1, terminal="-2*log(x)", times=[0.4, 1], paths=COUNT).paths.states[:, 1:, 0])
    times = np.array([0.4, 1])
    agree(logs, (0.3 - 0.125 - 2 * 0.25) * times, 0.25 * np.minimum.outer(times, times))


def test_wind_against_a_reflecting_wall():
    model = zakai.Diffusion([[0, 5]], [-1.5], 0.9, "exp(-x/0.27)", boundary="reflecting")
    states = zakai.smooth(model, times=[1.0], paths=COUNT).paths.states[:, 0, 0]
    assert kstest(states / 0.27, "expon").pvalue > 1e-3


def test_a_circle_and_a_cube():
    bounds = [[0, 1], [-5, 5], [-5, 5]]
    model = zakai.Diffusion(bounds, [0.7, 0, 0], [0.1, 0.5, 0.5], "exp(2*cos(2*pi*x) - (y*y + z*z)/2)",
                            boundary={"x": "periodic"})  # fmt: skip
    states = zakai.condition(model, 1, terminal="0.8*y - 0.4*z", times=[1], paths=2000, tolerance=0.03).paths.states
    assert states[..., 0].min() >= 0 and states[..., 0].max() < 1
    moves = states[:, 1] - states[:, 0]
    moves[:, 0] = (moves[:, 0] - 0.2) % 1 + 0.2
    agree(moves, [0.7, 0.2, -0.1], np.diag([0.01, 0.25, 0.25]))


def test_after_the_last_datum_walls_absorb():
    model = zakai.Diffusion([[0, 9]], [0], 1.1, zakai.Point([1]), boundary="absorbing", start=0)
    paths = zakai.smooth(model, zakai.Samples([0.0], [1.0], "x", 1), times=[1], paths=COUNT).paths
    alive = (paths.table()["t"] == 1).sum()
    assert alive == np.isfinite(paths.states[:, 1]).sum()
    assert alive / COUNT == pytest.approx(2 * norm.cdf(1 / 1.1) - 1, abs=0.025)


def test_a_chain_is_exact():
    rates, prior = np.array([[-1, 1, 0], [0.5, -1.5, 1], [2, 0, -2]]), np.array([0.5, 0.3, 0.2])
    data = zakai.Samples(TIMES[:3], VALUES[:3], "x", 0.8)
    states = zakai.smooth(zakai.Chain(rates, prior), data, paths=50_000).paths.states[..., 0]
    a, b, c = norm.pdf(VALUES[:3, None], np.arange(3), 0.8)
    joint = np.einsum("i,ij,jk->ijk", prior * a, expm(0.3 * rates) * b, expm(0.6 * rates) * c)
    expected = 50_000 * joint.ravel() / joint.sum()
    assert ((np.bincount(states @ [9, 3, 1], minlength=27) - expected) ** 2 / expected).sum() < 55


def two_basins():
    """A slit, far thinner than a step, that paths must go round."""
    water = shapely.box(0, 0, 2, 1).difference(shapely.box(0.995, -1, 1.005, 0.8))
    model = zakai.Diffusion(water, [0.2, 0], 0.4, "exp(-20*((x - 0.7)**2 + (y - 0.2)**2))*(x < 1)")
    data = zakai.Samples([0, 2], [[0.7, 0.2], [1.3, 0.2]], ["x", "y"], 0.15)
    found = zakai.smooth(model, data, times=np.linspace(0, 2, 41), paths=400, tolerance=0.05)
    return found.paths.states, found.smoother.mean, found.smoother.sd, shapely.contains_xy(water, *found.paths.states.T)


def test_paths_go_round_a_barrier():
    states, mean, sd, inside = two_basins()
    crossings = np.diff(np.sign(states[..., 0] - 1)) != 0
    assert inside.all() and crossings.any(1).mean() > 0.3
    assert np.maximum(states[:, 1:, 1], states[:, :-1, 1])[crossings].min() > 0.6
    assert abs((states.mean(0) - mean) / sd).max() < 4 / 20


def test_one_long_move_rounds_a_corner():
    """Brownian motion in a wedge of angle ω keeps r^(π/ω) cos(πθ/ω) in the mean, which a straight move does not."""
    walker = Walker(zakai.initial_cells(zakai.Polygon(shapely.box(-9, -9, 9, 9) - shapely.box(0, -9, 9, 0))))
    rng, start = np.random.default_rng(0), np.tile([[0.4], [0.1]], 100_000)
    cloud, move = Cloud(start, walker.locate(start)), 0.8 * rng.standard_normal(start.shape)

    def drift(points):
        x, y = np.c_[start[:, 0], points]
        harmonic = np.hypot(x, y) ** (2 / 3) * np.cos(np.arctan2(y, x) % (2 * np.pi) * 2 / 3)
        return abs(harmonic[1:].mean() - harmonic[0]) / harmonic.std()

    pieces = Corners(walker, 0.01).move(cloud, move, 0.8 * np.eye(2)[..., None], 1.6, rng)[0]
    assert drift(pieces.points) < 0.01 and drift(walker.move(*cloud, move).points) > 0.1


def test_two_times_that_differ_by_rounding_leave_the_later_substeps_long(monkeypatch):
    counts, fly = [], Guide._fly
    monkeypatch.setattr(Guide, "_fly", lambda *arguments: counts.append(arguments[3]) or fly(*arguments))
    model, times = zakai.Diffusion([[-6, 6]], sigma=1, prior="exp(-x**2/2)"), [0, 0.3, 0.1 + 0.2, 0.6, 1]
    states = zakai.condition(model, 1, terminal="x", times=times, paths=COUNT).paths.states[..., 0]
    times = np.unique(times)
    agree(states, 1 + times, 1 + np.minimum.outer(times, times))
    assert set(counts) == {1}  # one substep of Brownian motion is exact


def test_estimates_state_their_errors():
    states = np.random.default_rng(0).normal(3, 2, (10_000, 2, 1))
    states[2500:, 1] = np.nan
    mean, error = zakai.Paths(np.arange(2.0), states).estimate()
    assert error.ravel() == pytest.approx([0.02, 0.04], rel=0.05) and (abs(mean - 3) < 4 * error).all()
    assert zakai.Paths(np.arange(2.0), states).estimate(lambda x: x[:, 0, 0] > 3)[1] == pytest.approx(0.005, rel=0.01)


def test_staying_for_ever():
    square = zakai.Polygon([[0, 0], [1, 0], [1, 1], [0, 1]])
    model = zakai.Diffusion(square, [0.8, 0], 0.7, zakai.Point([0.2, 0.5]), boundary="absorbing")
    states = zakai.eigen(model, tolerance=0.03).sample(3000, [0.5, 1.5]).states
    assert states.min() > 0 and states.max() < 1
    for x in states[:, -1].T:
        assert kstest(x - np.sin(2 * np.pi * x) / (2 * np.pi), "uniform").pvalue > 1e-3


def test_a_chain_that_stays_for_ever():
    chain = zakai.Chain([[-3, 2, 1], [1, -1, 0], [0, 0, 0]], zakai.Point(0))
    found = zakai.eigen(chain)
    states = found.sample(COUNT, [0.4]).states[:, 1, 0]
    assert states.max() == 1
    assert states.mean() == pytest.approx(expm(0.4 * found.conditioned_rates().toarray())[0, 1], abs=0.025)


def test_a_biased_sample_is_refused(monkeypatch):
    monkeypatch.setattr(sampling.Guide, "_tilt", lambda self, cloud, *_: (1 + 0 * cloud.cell, 0 * cloud.points))
    monkeypatch.setattr(sampling.Guide, "step", lambda self, cloud, *_: (cloud, cloud.cell < 0))
    with pytest.raises(zakai.Refusal, match=r"at t = 0\.9.* miss the law"):
        relaxation(count=500)


@pytest.mark.parametrize("keys", [{"count": -1}, {"count": 1.5}, {"count": 10**9}, {"seed": "a"}])
def test_bad_requests(keys):
    with pytest.raises(zakai.InputError, match=r"paths|seed"):
        relaxation(**keys)


def test_the_race_draws_from_the_weighted_law():
    rng = np.random.default_rng(0)

    def propose(runners, late):
        x = rng.standard_normal(len(runners))
        return Cloud(x[None], 0 * runners), norm.pdf(x, 1, 0.3) / norm.pdf(x)

    won, lost = race(propose, Cloud(np.zeros((1, 20_000)), np.zeros(20_000, int)), 1e-3, rng, lambda *_: True)
    assert not lost.any() and kstest((won.points[0] - 1) / 0.3, "norm").pvalue > 1e-3


SKEWED = Cells("quadrilateral", np.array([[0, 0], [1, 0], [0, 1], [1.3, 1.2]]), np.array([[0, 1, 2, 3]]))
TETRAHEDRON = Cells("tetrahedron", 3.5 * np.eye(4, 3, -1), np.array([[0, 1, 2, 3]]))
INTERVALS = Cells("interval", np.array([[0], [1], [0.4]]), np.array([[0, 2], [1, 2]]))


@pytest.mark.parametrize(
    "domain", [[[0, 1], [0, 2], [-1, 1]], shapely.box(0, 0, 1, 2), SKEWED, TETRAHEDRON, INTERVALS], ids=range(5)
)
def test_the_interpolant_is_the_spaces_own(domain):
    model, rng = zakai.Diffusion(domain, sigma=1, boundary="reflecting"), np.random.default_rng(0)
    layout = first_layout(model, zakai.Solver(), MPI.COMM_SELF).halved()
    space = layout.space(3)
    evaluate, values, points = (
        interpolant(model, layout, space),
        rng.random(space.size),
        rng.random((len(space.nodes), 50)),
    )
    found = evaluate(values, points, evaluate.walker.locate(points))
    assert found == pytest.approx(space.evaluate(values, points.T), abs=1e-7)
