"""The minimum-energy path, against Kalman's smoother and Hamilton's equations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import solve_bvp

from ranks import on_ranks
from zakai import Chain, Diffusion, InputError, Linear, Path, Point, Polygon, Refusal, Samples, minimum_energy
from zakai.methods.energy.collocation import Curve, minimise
from zakai.methods.energy.landscape import Landscape

A, LINE = np.array([[0, 1.2], [-0.8, -0.5]]), [[-5, 5]]


def rotor(covariance=0.4):
    return Linear(A, [[0], [0.7]], [[1.3, 0.2], [-0.4, 0.9]], [0.2, 0.5], [0.4, -0.6], covariance, [0.2, -0.4], start=0)


@pytest.mark.parametrize("kind", ["samples", "path"])
@pytest.mark.parametrize("covariance", [0.4, 0.0])
@pytest.mark.parametrize("tolerance", [1e-2, 1e-6])
def test_on_a_linear_model_it_is_the_smoother(kind, covariance, tolerance):
    linear = rotor(covariance)
    data = linear.simulate(np.cumsum([1e-4, 0.3, 0, 0.7, 0.01, 60, 0.4]), 1, "samples")[1]
    data = getattr(linear, kind)(np.unique(data.times), np.delete(data.values, 2, 0)) if kind == "path" else data
    found = minimum_energy(linear.model(LINE * 2), data, times=[0.5, 63], guess=[0, 0], tolerance=tolerance)
    exact = linear.smooth(data, [0.5, 63]).law
    assert abs((found.path - exact.mean) / exact.sd).max() <= found.error_estimate <= tolerance
    assert_allclose(found.sd, exact.sd, rtol=0.02)


def test_time_steps_are_of_order_four():
    linear = rotor()
    data = linear.simulate([0, 1, 2], 2, "path")[1]
    land, exact, errors = Landscape(linear.model(LINE * 2), data), linear.smooth(data).law.mean, []
    for n in 8, 16, 32:
        flat = Curve(
            np.linspace(0, 2, 2 * n + 1), np.zeros((2 * n + 1, 2)), np.zeros((2 * n, 2, 2)), np.zeros((2 * n, 2, 1))
        )
        errors.append(abs(minimise(land, flat, 1e-8).curve.nodes[::n] - exact).max())
    assert_allclose(-np.diff(np.log2(errors)), 4, atol=0.1)


def test_a_nonlinear_path_obeys_hamiltons_equations():
    model = Diffusion(LINE, ["x - x**3 + 0.3*sin(2*t)"], "0.5 + 0.1*x**2", "exp(-(x + 1)**2/0.2)")
    times = np.linspace(0, 3, 7)
    found = minimum_energy(model, Path([0, 3], [0, 2.4], "sin(x)", 0.4), times=times, guess=-1, tolerance=1e-6)

    def hamilton(t, state):
        x, costate, _ = state
        sigma = 0.5 + 0.1 * x**2
        u, pull = -sigma * costate, (np.sin(x) - 0.8) * np.cos(x) / 0.16
        cost = u**2 / 2 + (np.sin(x) / 2 - 0.8) * np.sin(x) / 0.16
        return x - x**3 + 0.3 * np.sin(2 * t) + sigma * u, -pull - costate * (1 - 3 * x**2 + 0.2 * x * u), cost

    def ends(a, b):
        return np.array([a[1] + (a[0] + 1) / 0.1, b[1], a[2] - (a[0] + 1) ** 2 / 0.2])

    rough = np.array([found.path[:, 0].round(1), -2 * found.control[:, 0].round(1), 0 * times])
    x, costate, energy = solve_bvp(hamilton, ends, times, rough, tol=1e-8, max_nodes=10**4).sol(times)
    assert np.ptp(x) > 1
    assert_allclose(found.path[:, 0], x, atol=1e-6)
    assert_allclose(found.control[:, 0], -(0.5 + 0.1 * x**2) * costate, atol=1e-5)
    assert_allclose(found.energy, energy[-1], atol=1e-6)


def test_columns_jumps_and_a_period():
    model = Diffusion([[0, 1]], ["wind + where(t < 0.3, 0, 1)"], 0.2, Point(0.9), boundary="periodic")
    data = Samples([0, 0.5, 1], [np.nan, np.nan, np.nan], "x", 1, columns={"wind": [0.4, -0.2, 9]})
    assert_allclose(minimum_energy(model, data, guess=0.9).path[:, 0], [0.9, 0.3, 0.7])


def test_a_saddle_is_left():
    model, data = Diffusion(LINE, None, 0.5, Point(0), start=0), Samples([2], [1.5], "x**2", 0.3)
    assert_allclose(abs(minimum_energy(model, data, guess=0, tolerance=1e-5).path), (1.5 - 0.09) ** 0.5, atol=1e-5)


def test_the_default_guess_finds_the_deeper_basin():
    model = Diffusion(LINE, ["x - x**3"], 0.3, "exp(-(x - 0.2)**2)")
    data = Samples(np.arange(6.0), np.full(6, 0.9), "x**2 - 0.1*x", 0.05)
    found, other = minimum_energy(model, data), minimum_energy(model, data, guess=-1)
    assert found.path.min() > 0.9 and other.path.max() < -0.8 and found.energy < other.energy


def smoothest():
    linear = rotor()
    return minimum_energy(linear.model(LINE * 2), linear.simulate(np.arange(5.0))[1], guess=[0, 0]).path


def test_ranks_agree():
    for path in on_ranks(2, smoothest):
        assert_array_equal(path, smoothest())


def test_walls_and_chains_are_refused():
    data = Samples([1], [[0.2, 1.8]], ["x", "y"], 0.05)
    notch = Polygon([[0, 0], [2, 0], [2, 0.5], [0.5, 0.5], [0.5, 2], [0, 2]])
    inside, across = (Diffusion(notch, None, 0.5, Point(at), start=0) for at in ([0.2, 0.2], [1.8, 0.2]))
    assert_allclose(minimum_energy(inside, data, guess=[0.2, 1]).path, [[0.2, 0.2 + 1.6 / 1.01]], atol=1e-6)
    with pytest.raises(Refusal, match="leaves the domain"):
        minimum_energy(across, data, guess=[0.2, 1])
    with pytest.raises(Refusal, match="no single minimum"):
        minimum_energy(Diffusion(notch, None, 0.5), Samples([0, 1], [0.2, 0.3], "x", 0.1), guess=[0.2, 1])
    with pytest.raises(InputError, match="a chain"):
        minimum_energy(Chain([[-1, 1], [1, -1]]), data)
