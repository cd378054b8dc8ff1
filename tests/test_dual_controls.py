"""The dual system under other controls: J is the estimator's error, and the linear-quadratic optimum is Kalman's."""

import numpy as np
import pytest
from scipy.integrate import solve_ivp

import zakai
from test_dual import CHAIN, HORIZON, NOISE, PRIOR, RATES, SENSOR, WELL, F, H, batch_of, exact, observed
from zakai.methods.dual.linear import Plan

ROWS = 80


def simulated(control, start, innovation=False, count=20_000):
    """The mean and the mean square of F(X_T) − S_T over simulated paths, with Euler's sums and a filter of its own."""
    drawn, step = zakai.simulate_ensemble(CHAIN, SENSOR, HORIZON, HORIZON / ROWS, count, 7), HORIZON / ROWS
    laws, estimates = np.tile(PRIOR, (count, 1)), np.full(count, start)
    for row, rises in enumerate(np.diff(drawn.values[..., 0]).T):
        estimates -= control((row + 0.5) * step, laws) * (rises - innovation * step * laws @ H)
        laws = (laws + step * laws @ RATES) * np.exp((rises[:, None] - H * step / 2) * H / NOISE**2)
        laws /= laws.sum(1, keepdims=True)
    misses = F[drawn.states[:, -1, 0].astype(int)] - estimates
    return misses.mean(), np.mean(misses**2)


@pytest.mark.parametrize("innovation", [False, True])
@pytest.mark.parametrize(
    "asked, control",
    [
        ({"control": "0.9*t - 0.6"}, lambda t, laws: 0.9 * t - 0.6),
        ({"feedback": "1.2*p - t", "means": {"p": "x == 1"}}, lambda t, laws: 1.2 * laws[:, 1] - t),
    ],
)
def test_the_cost_is_the_mean_squared_error(asked, control, innovation):
    found = zakai.dual(CHAIN, SENSOR, F, HORIZON, **asked, innovation=innovation, steps=0, tolerance=0.015)
    bias, error = simulated(control, found.estimator[0], innovation)
    assert abs(bias) < 0.025 and found.cost == pytest.approx(error, abs=0.03)
    assert found.cost == pytest.approx(found.mean_squared_error, abs=0.015)
    assert found.cost > found.expected_variance + 0.05 and found.costate is None


def test_a_feedbacks_sensitivity_is_the_derivative_of_its_state():
    def solve(tilt):
        model = CHAIN.replace(prior=PRIOR * np.exp(tilt * H / NOISE**2))
        law, solver = lambda filters: filters.mean(H) ** 2 - filters.t, zakai.Solver(0.05, substeps=1)
        return zakai.dual(model, SENSOR, F, HORIZON, feedback=law, steps=0, samples=2048, solver=solver)

    sensitivity = solve(0).sensitivity[0, 0]
    assert sensitivity == pytest.approx((solve(0.01).state - solve(-0.01).state)[0] / 0.02, abs=5e-3)
    assert abs(sensitivity).max() > 0.1


def kalman(data):
    """The chain's Kalman filter and its covariance at the last time, from their differential equations."""

    def field(t, packed, slope):
        law, mean, covariance = packed[:3], packed[3:6], packed[6:].reshape(3, 3)
        flows, gain = law[:, None] * RATES, covariance @ H / NOISE**2
        energy = np.diag(law @ RATES) - flows - flows.T
        growth = covariance @ RATES + RATES.T @ covariance + energy - np.outer(gain, gain) * NOISE**2
        return np.concatenate([law @ RATES, mean @ RATES + gain * (slope - mean @ H), growth.ravel()])

    packed = np.concatenate([PRIOR, PRIOR, (np.diag(PRIOR) - np.outer(PRIOR, PRIOR)).ravel()])
    for *span, slope in zip(data.times, data.times[1:], data.slopes[:, 0]):
        packed = solve_ivp(field, span, packed, args=(slope,), rtol=1e-11, atol=1e-13).y[:, -1]
    return packed[3:6], packed[6:].reshape(3, 3)


def test_the_best_linear_control_of_a_chain_is_its_kalman_filter():
    mean, covariance = kalman(data := observed())
    found = zakai.dual(CHAIN, data, F, control="linear", steps=64, samples=1, tolerance=1e-5)
    assert [found.cost, found.linear_cost] == pytest.approx([F @ covariance @ F] * 2, abs=1e-7)
    assert found.control[-1, 0] == pytest.approx(-H @ covariance @ F / NOISE**2, abs=1e-6)
    assert found.kalman[-1] == pytest.approx(mean, abs=1e-6) and found.estimator[-1] == pytest.approx(
        mean @ F, abs=1e-4
    )
    assert found.cost > exact(PRIOR, HORIZON)[3] and not found.sensitivity.any()


def test_the_linear_cost_converges_at_second_order():
    wanted = F @ kalman(observed())[1] @ F
    errors = [Plan.best(batch_of(CHAIN, SENSOR, steps), F, 1e-9).terms.sum() - wanted for steps in (8, 16, 32)]
    assert np.log2(np.divide(errors[:-1], errors[1:])) == pytest.approx(2, abs=0.02)


@pytest.mark.parametrize("seed", range(4))
def test_no_deterministic_control_beats_the_best(seed):
    rng = np.random.default_rng(seed)
    model = zakai.Chain(rng.exponential(1, (5, 5)) * (1 - np.eye(5)), rng.dirichlet(np.ones(5)))
    batch, target = batch_of(model, zakai.Path(h=rng.normal(size=(2, 5)), noise=[0.3, 0.8]), 10), rng.normal(size=5)
    best, change = Plan.best(batch, target, 1e-10), 0.01 * rng.normal(size=(len(batch), 2))
    up, down = (Plan.of(batch, target, best.control + sign * change).terms.sum() for sign in (1, -1))
    assert up == pytest.approx(down, abs=1e-11) and up > best.terms.sum() + 1e-5


def test_kalman_bucy_duality_in_the_plane():
    linear = zakai.Linear([[-0.3, 0.8], [-0.6, -0.5]], [0.6, 0.7], [[1.2, 0.3]], 0.6, [0.3, -0.2], [0.4, 0.3])
    data, probes = linear.simulate(np.linspace(0, 0.5, 3), 2, "path")[1], np.array([[0.5, -1], [-0.7, 0.2]])
    model, solver = linear.model(zakai.Box([[-4, 4], [-4, 4]])), zakai.Solver(5e-3)
    found = zakai.dual(model, data, "x - 2*y", control="linear", steps=2, probes=probes, samples=1, solver=solver)
    wanted = linear.dual([1, -2], found.times)
    assert found.cost == pytest.approx(wanted.cost, abs=1e-3)
    assert found.control == pytest.approx(wanted.control, abs=1e-3)
    assert found.probed == pytest.approx(wanted.state @ probes.T, abs=2e-3)


def test_the_best_linear_estimator_on_a_mesh_is_a_regression():
    sensor = zakai.Path(h="tanh(2*x)", noise=0.4)
    found = zakai.dual(WELL, sensor, "x", HORIZON, control="linear", steps=0)
    drawn = zakai.simulate_ensemble(WELL, sensor, HORIZON, HORIZON / 8, 20_000, 1)
    design = np.column_stack([np.ones(20_000), np.diff(drawn.values[..., 0])])
    fit, (squares,), *_ = np.linalg.lstsq(design, drawn.states[:, -1, 0])
    assert found.cost == pytest.approx(squares / 20_000, rel=0.04) and found.estimator[0] == pytest.approx(
        fit[0], abs=0.015
    )
    assert found.cost == pytest.approx(found.mean_squared_error, abs=1e-2) and found.cost > found.expected_variance
