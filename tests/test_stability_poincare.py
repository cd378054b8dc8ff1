"""Poincaré constants against exact answers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.linalg import solve_continuous_lyapunov

import zakai
from ranks import on_ranks
from zakai import Chain, Diffusion, InputError, Path, Refusal, Solver, poincare
from zakai.methods.stability.bounds import bounds
from zakai.operators.spectra.poincare import of_chain


@pytest.mark.parametrize("states", [4, 150])
def test_a_cycle(states):
    found = poincare(Chain(1.3 * np.roll(np.eye(states), 1, 1), zakai.Point(0)))
    assert_allclose(found.constant, 2.6 * (1 - np.cos(2 * np.pi / states)), rtol=1e-7)


def test_two_ergodic_classes_have_no_gap():
    assert poincare(Chain(np.kron(np.eye(2), [[0, 1], [2, 0]]))).constant < 1e-12


def test_two_states_along_a_run():
    chain = Chain([[0, 0.4], [1.7, 0]], zakai.Point(0))
    data = zakai.simulate(chain, Path(h="2*x", noise=0.5), 2, 0.02, 1).observations
    found, p = poincare(chain, data, tolerance=1e-4), zakai.filter(chain, data, tolerance=1e-6).filter.probabilities
    assert found.rates[0] == np.inf
    assert_allclose(found.rates[1:], (p @ [0.4, 1.7])[1:] / p[1:].prod(1), rtol=1e-4)


def test_no_law_breaks_a_bound_and_its_function_attains_its_constant():
    rng = np.random.default_rng(0)
    for states in [2, 3, 5, 8, 50] * 4:
        moves, law = rng.random((states, states)) * (1 - np.eye(states)), rng.dirichlet(np.full(states, 0.3))
        rates = sparse.csr_array(moves - np.diag(moves.sum(1)))
        found, rows = of_chain(rates, law), (moves + 9 * np.eye(states)).min(1)
        assert found.rate >= max(bounds(rates, None, law, law).best, law @ rows) * (1 - 1e-9)
        energy = law @ (moves * np.square(found.function[:, None] - found.function)).sum(1)
        assert_allclose([energy, law @ found.function**2], [found.rate, 1], rtol=1e-6)


def test_a_rotating_gaussian():
    drift, sigma = np.array([[-0.8, 1], [-0.6, -1.1]]), np.array([[0.7, 0.2], [0, 1]])
    covariance = solve_continuous_lyapunov(drift, -sigma @ sigma.T)
    found = poincare(zakai.Linear(drift, sigma, [1, 0], 1, 0, 0.5).model([[-4, 4]] * 2))
    assert_allclose(found.constant, np.linalg.eigvals(np.linalg.solve(covariance, sigma @ sigma.T)).min(), rtol=1e-2)


def test_a_circle_and_the_order_of_convergence():
    """The drift keeps the law even, so the constant is σ² over the squared radius."""
    circle = Diffusion([[0, 4 * np.pi]], ["1.5"], 0.7, boundary="periodic")
    errors = [poincare(circle, solver=Solver(1e-9, cells, 2)).constant / (0.49 / 4) - 1 for cells in (8, 16)]
    assert_allclose(np.log2(errors[0] / errors[1]), 4, atol=0.1)
    assert errors[1] < 1e-4


def test_the_l_shape_has_its_first_neumann_eigenvalue():
    room = Diffusion(zakai.Polygon([[0, 0], [2, 0], [2, 1], [1, 1], [1, 2], [0, 2]]), None, 0.5)
    assert_allclose(poincare(room).constant, 0.25 * 1.47562182, rtol=1e-2)


def test_a_reversible_diffusion_has_twice_its_spectral_gap():
    """Differences in space make this double well a chain, whose second eigenvalue is the gap."""
    x = np.linspace(-3, 3, 601)
    rise = np.diff(x**2 - x**4 / 2 + 0.4 * x) / 0.49  # of the log-density
    up, down = (0.49 / 2 / 0.01**2 * np.exp(sign * rise / 2) for sign in (1, -1))
    gap = np.linalg.eigvalsh(np.diag(np.append(up, 0) + np.append(0, down)) - np.diag(np.sqrt(up * down), -1))[1]
    found = poincare(Diffusion([[-2, 2]], ["x - x**3 + 0.2"], 0.7, "exp(-4*x**2)"), tolerance=1e-4)
    assert_allclose(found.constant, 2 * gap, rtol=1e-4)


def test_the_kalman_bucy_filter_has_its_noise_over_its_variance(tmp_path):
    linear = zakai.Linear(-0.6, 0.8, 1.5, 0.7, 0.3, 0.5, start=0)
    data = linear.simulate(np.linspace(0, 1, 41), 1, "path")[1]
    found = poincare(linear.model([[-3, 3]]), data, tolerance=1e-4)
    assert_allclose(found.rates, 0.64 / linear.filter(data).filter.sd[::2, 0] ** 2, rtol=1e-4)
    found.save(tmp_path)
    loaded = zakai.load(tmp_path)
    assert_allclose(loaded.tables["poincare"]["beta"], found.rates)
    assert {"poincare.png", "poincare.pvd"} <= set(loaded.summary["files"])


def torus():
    model = Diffusion([[0, 1], [0, 2]], ["0.3", "1"], [0.5, 0.4], boundary="periodic")
    found = poincare(model, solver=Solver(1e-5, [28, 28], 2))
    return found.constant, found.space.comm.size


def test_ranks_share_a_torus():
    for constant, ranks in on_ranks(2, torus):
        assert ranks == 2
        assert_allclose(constant, (0.4 * np.pi) ** 2, rtol=1e-5)


@pytest.mark.parametrize(
    ("drift", "boundary", "error", "words"),
    [
        ("0", "open", Refusal, "no invariant law"),
        ("-tanh(x)", "open", Refusal, "far tails"),
        ("-x*t", "open", InputError, "changes with t"),
        ("-x", "absorbing", InputError, "absorb"),
    ],
)
def test_refusals(drift, boundary, error, words):
    with pytest.raises(error, match=words):
        poincare(Diffusion([[-8, 8]], [drift], 1, "exp(-x**2)", boundary=boundary))
