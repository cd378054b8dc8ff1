"""The exact solutions, against joint Gaussians, ordinary differential equations and a plain grid."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import quad_vec, solve_ivp, trapezoid
from scipy.linalg import expm, solve_continuous_lyapunov
from scipy.stats import multivariate_normal, norm

from zakai import Benes, InputError, Linear, Point, Refusal, Samples

A, SIGMA, OFFSET = np.array([[-0.3, 1.2], [-0.8, -0.5]]), np.array([[0.0], [0.7]]), np.array([0.2, -0.4])
H, NOISE = np.array([[1.3, 0.2], [-0.4, 0.9]]), np.array([0.5, 0.8])
MEAN, COVARIANCE = np.array([0.4, -0.6]), np.array([[0.5, 0.1], [0.1, 0.3]])
ROTOR = Linear(A, SIGMA, H, NOISE, MEAN, COVARIANCE, OFFSET, start=0)


def joint(times, covariance):
    """The mean and covariance of the states at all times together."""
    rest, steady = -np.linalg.solve(A, OFFSET), solve_continuous_lyapunov(A, -SIGMA @ SIGMA.T)
    at = {t: steady + expm(A * t) @ (covariance - steady) @ expm(A * t).T for t in times}
    blocks = [[expm(A * (s - t)) @ at[t] if s >= t else at[s] @ expm(A * (t - s)).T for t in times] for s in times]
    return np.concatenate([rest + expm(A * t) @ (MEAN - rest) for t in times]), np.block(blocks)


@pytest.mark.parametrize("covariance", [COVARIANCE, np.zeros((2, 2))])
def test_samples_match_one_joint_gaussian(covariance):
    times, extra = np.array([1e-7, 0.3, 0.3, 1.1, 1.4, 9000.0]), [0.0, 0.7, 9001.0]
    values = np.random.default_rng(0).normal(size=(6, 2))
    values[1, 0] = values[4] = np.nan
    linear = Linear(A, SIGMA, H, NOISE, MEAN, covariance, OFFSET, start=0)
    result = linear.smooth(linear.samples(times, values), extra)
    grid = np.union1d(times, extra)
    mean, cov = joint(grid, covariance)
    for k, now in enumerate(grid):
        for law, until in (result.filter, now), (result.smoother, np.inf):
            used = (~np.isnan(values) & (times <= until)[:, None]).ravel()
            see, y = np.kron(times[:, None] == grid, H)[used], values.ravel()[used]
            predicted = see @ cov @ see.T + np.diag(np.tile(NOISE**2, 6)[used])
            gain, own = cov @ see.T @ np.linalg.inv(predicted), slice(2 * k, 2 * k + 2)
            assert_allclose(law.mean[k], (mean + gain @ (y - see @ mean))[own], atol=1e-11)
            assert_allclose(law.covariance[k], (cov - gain @ see @ cov)[own, own], atol=1e-11)
    assert_allclose(result.log_evidence, multivariate_normal(see @ mean, predicted).logpdf(y), atol=1e-9)
    assert_allclose(result.diagnostics["log_density"].sum(), result.log_evidence)


def test_path_matches_the_kalman_bucy_equations():
    times = np.array([0, 0.2, 1.5, 1.6, 2.5, 9.0])
    values = ROTOR.simulate(times, 1, "path")[1].values.copy()
    values[3, 1] = np.nan
    data = ROTOR.path(times, values)
    result, spread = ROTOR.smooth(data, [0.9]), SIGMA @ SIGMA.T
    rows, pieces, state = np.searchsorted(result.filter.times, times), [], np.r_[MEAN, COVARIANCE.ravel(), 0]

    def forward(t, state, slope, weight):
        m, cov = state[:2], state[2:6].reshape(2, 2)
        gain = cov @ H.T * weight
        evidence = weight @ ((slope - H @ m / 2) * (H @ m) - np.diag(H @ cov @ H.T) / 2)
        riccati = A @ cov + cov @ A.T + spread - gain @ H @ cov
        return np.r_[A @ m + OFFSET + gain @ (slope - H @ m), riccati.ravel(), evidence]

    def backward(t, state, piece):
        pull = spread @ np.linalg.inv(piece(t)[2:6].reshape(2, 2))
        cov = (A + pull) @ state[2:].reshape(2, 2)
        return np.r_[A @ state[:2] + OFFSET + pull @ (state[:2] - piece(t)[:2]), (cov + cov.T - spread).ravel()]

    options = {"method": "DOP853", "rtol": 1e-11, "atol": 1e-12, "dense_output": True}
    for k, slope in enumerate(data.slopes[:-1]):
        arguments = np.nan_to_num(slope), ~np.isnan(slope) / NOISE**2
        pieces.append(solve_ivp(forward, times[k : k + 2], state, args=arguments, **options).sol)
        state, row = pieces[-1](times[k + 1]), rows[k + 1]
        assert_allclose(np.r_[result.filter.mean[row], result.filter.covariance[row].ravel()], state[:6], atol=1e-9)
    assert_allclose(result.log_evidence, state[6], atol=1e-9)
    state = state[:6]
    for k in reversed(range(5)):
        state = solve_ivp(backward, times[[k + 1, k]], state, args=(pieces[k],), **options).y[:, -1]
        assert_allclose(np.r_[result.law.mean[rows[k]], result.law.covariance[rows[k]].ravel()], state, atol=1e-8)


def test_a_long_path_reaches_the_steady_state():
    steady = ROTOR.steady_state()
    result = ROTOR.filter(ROTOR.path([0, 1e4, 2e4, 3e4], np.zeros((4, 2))))
    assert_allclose(result.filter.covariance[-1], steady.covariance, atol=1e-12)
    mean = H @ result.filter.mean[-1]
    loss = (mean**2 + np.diag(H @ steady.covariance @ H.T)) @ NOISE**-2 / 2
    assert_allclose(result.diagnostics["log_density"][-1], -1e4 * loss, rtol=1e-10)
    assert_allclose(Linear(0.6, 0.5, 2, 0.4, 0, 1).steady_state().rate, np.hypot(0.6, 0.5 * 2 / 0.4))
    with pytest.raises(Refusal, match="no steady state"):
        Linear(0.6, 0.5, 0, 0.4, 0, 1).steady_state()


def test_dual_control_costs_the_variance_and_gives_the_mean():
    times, terminal = np.linspace(0, 1.5, 1501), np.array([1.0, -2.0])
    dual, data = ROTOR.dual(terminal, times), ROTOR.simulate(times, 2, "path")[1]
    y, u = dual.state, dual.control
    assert_allclose(-np.gradient(y, times, axis=0, edge_order=2), y @ A + u @ H, atol=1e-4)
    running = ((NOISE * u) ** 2).sum(1) + ((y @ SIGMA) ** 2).sum(1)
    assert_allclose(y[0] @ COVARIANCE @ y[0] + trapezoid(running, times), dual.cost, rtol=1e-5)
    estimate = y[0] @ MEAN + trapezoid(y @ OFFSET, times) - np.sum((u[1:] + u[:-1]) / 2 * np.diff(data.values, axis=0))
    assert_allclose(estimate, terminal @ ROTOR.filter(data).filter.mean[-1], atol=1e-5)


@pytest.mark.parametrize("kind", ["samples", "path"])
def test_benes_matches_finite_differences(kind):
    benes, times = Benes(0.9, 0.7, 1.4, 0.8, 0.3, 0.2), np.array([0.0, 0.4, 1.0])
    data, model = benes.simulate(times, 3, kind)[1], benes.model([[-7, 7]])
    exact, errors = benes.smooth(data), []
    for count in 141, 281:
        x, dx = np.linspace(-7, 7, count, retstep=True)
        up, down = np.eye(count, k=1), np.eye(count, k=-1)
        generator = model.drift_at(x[None], {}).T * (up - down) / (2 * dx)
        generator += 0.7**2 / 2 * (up + down - 2 * np.eye(count)) / dx**2
        logs = data.log_likelihood(model, x[None], np.arange(3), times)
        likelihoods, potentials = (np.exp(logs), 0 * logs) if kind == "samples" else (np.ones_like(logs), logs)
        steps = [expm(gap * (generator + np.diag(v))) for gap, v in zip(np.diff(times), potentials)]
        prior = np.cosh(0.9 * x / 0.7) * norm.pdf(x, 0.3, 0.2**0.5)
        assert np.ptp(model.prior(x[None], {}) / prior) < 1e-9
        p = (prior / prior.sum() * likelihoods[0]) @ steps[0] * likelihoods[1]
        found, wanted = [np.log(p @ steps[1] @ likelihoods[2])], [exact.log_evidence]
        for w, law in (p, exact.filter), (p * (steps[1] @ likelihoods[2]), exact.smoother):
            found += [np.average(x, weights=w), np.cov(x, aweights=abs(w), bias=True) ** 0.5]
            wanted += [law.mean[1, 0], law.sd[1, 0]]
        errors.append(np.subtract(found, wanted))
    assert abs(4 * errors[1] - errors[0]).max() / 3 < 2e-5


def test_simulation_has_the_right_law():
    gap = 0.8
    states, data = ROTOR.simulate(gap * np.arange(20_000), 4, "path")
    moves = states[1:] - states[:-1] @ expm(A * gap).T
    added = quad_vec(lambda t: expm(A * t) @ SIGMA @ SIGMA.T @ expm(A * t).T, 0, gap)[0]
    assert_allclose(np.cov(moves.T), added, rtol=0.05)
    assert_allclose(data.values[-1] / data.times[-1], -H @ np.linalg.solve(A, OFFSET), atol=0.03)
    residuals = ROTOR.filter(ROTOR.simulate(gap * np.arange(3000), 5)[1]).diagnostics["residual_1"]
    assert abs(residuals.mean()) < 0.08 and abs(residuals.std() - 1) < 0.06


def test_model_is_the_same_model():
    model, x = ROTOR.model([[-5, 5]] * 2), np.random.default_rng(0).normal(size=(2, 7))
    assert_allclose(model.drift_at(x, {}), A @ x + OFFSET[:, None])
    assert_allclose(model.sigma_at(x, {})[..., 0], SIGMA)
    assert np.ptp(np.log(model.prior(x, {})) - multivariate_normal(MEAN, COVARIANCE).logpdf(x.T)) < 1e-12
    assert Benes(1, 1, 1, 1, 0.5, 0).model([[-5, 5]]).prior == Point((0.5,))


def test_bad_input_is_named():
    with pytest.raises(InputError, match="covariance"):
        Linear(A, SIGMA, H, NOISE, MEAN, [[1, 2], [2, 1]])
    with pytest.raises(InputError, match="before the prior"):
        ROTOR.filter(ROTOR.samples([-1.0], [[0, 0]]))
    with pytest.raises(Refusal, match="overflows"):
        Linear(1, 1, 1, 1, 0, 1).filter(Samples([0, 1e4], [0, 0], "x", 1))
