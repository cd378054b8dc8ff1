"""The pathwise fields, Hamilton's equations, and the cost of controls."""

import numpy as np
import pytest
from scipy.linalg import expm

import zakai
from ranks import on_ranks
from zakai import Box, Chain, Diffusion, InputError, Path, Solver

NOISE, KNOTS, Z = 0.7, np.linspace(0, 1, 5), np.array([0, 0.35, 0.2, 0.6, 0.75])
WELL = Diffusion(Box([[-4, 4]]), "0.3 - x - 0.5*sin(x)", "0.8 + 0.1*cos(x)", "exp(-(x - 0.2)**2)")
DATA = Path(KNOTS, Z, "x + 0.3*sin(2*x)", NOISE)
RATES, LEVELS = np.array([[-1.5, 1.0, 0.5], [0.3, -1.0, 0.7], [2.0, 0.0, -2.0]]), np.array([0.2, 1.5, -1.0])
CHAIN, SWITCHES = Chain(RATES, [0.5, 0.3, 0.2]), Path(KNOTS, Z, [LEVELS.tolist()], NOISE)


def residuals(step, solver):
    """What μ and λ leave of their equations near t = 0.375, by central differences of that step."""
    x = (np.linspace(-1, 1, 5)[:, None] + step * np.arange(-1, 2)).ravel()
    times = 0.375 + step / 2 * np.arange(-1, 2)
    found = zakai.pathwise(WELL, DATA, times=times, probes=x, solver=solver)
    x, h = x.reshape(5, 3), (x + 0.3 * np.sin(2 * x)).reshape(5, 3)
    mu, lam, tilt = found.mu.reshape(3, 5, 3), found.lam.reshape(3, 5, 3), h * np.interp(0.375, KNOTS, Z) / NOISE**2
    drift, diffusion = 0.3 - x - 0.5 * np.sin(x), (0.8 + 0.1 * np.cos(x)) ** 2 / 2
    first, second = np.array([-1, 0, 1]) / 2 / step, np.array([1, -2, 1]) / step**2
    p, q, loss = np.exp(mu[1] + tilt), np.exp(lam[1] - tilt), h[:, 1] ** 2 / 2 / NOISE**2
    forward = (diffusion * p @ second - drift * p @ first) / p[:, 1] - loss
    backward = (diffusion[:, 1] * (q @ second) + drift[:, 1] * (q @ first)) / q[:, 1] - loss
    return abs(np.array([(mu[2] - mu[0])[:, 1] / step - forward, (lam[0] - lam[2])[:, 1] / step - backward])).max(1)


def test_the_fields_satisfy_their_equations():
    coarse, fine = (residuals(0.1 / k, Solver(cells=12 * k, degree=6, substeps=8 * k)) for k in (1, 2))
    assert np.log2(coarse / fine) == pytest.approx([2, 2], abs=0.3) and fine.max() < 0.01


def test_the_fields_of_a_linear_model_give_kalmans_laws():
    x, model = np.array([-1.0, 0, 1]), zakai.Linear(-0.6, 0.8, 1.3, NOISE, 0.2, 0.5)
    data = model.path(KNOTS, Z)
    exact, found = model.smooth(data), zakai.pathwise(model.model(Box([[-4, 4]])), data, probes=x, tolerance=1e-5)

    def logs(law):
        return -(((x - law.mean) / law.sd) ** 2) / 2 - np.log(law.sd * (2 * np.pi) ** 0.5)

    tilt = 1.3 * x * Z[:, None] / NOISE**2
    assert found.cost == pytest.approx(-exact.log_evidence, abs=2e-5)
    assert found.mu + found.lam + found.cost == pytest.approx(logs(exact.smoother), abs=1e-4)
    assert np.diff(found.mu + tilt) == pytest.approx(np.diff(logs(exact.filter)), abs=1e-4)
    assert found.value[-1] == pytest.approx(-tilt[-1])
    assert found.control[:, 1, 0] == pytest.approx(0.8 * (found.lam - tilt) @ [-0.5, 0, 0.5], abs=1e-4)


def test_a_chain_against_matrix_exponentials():
    found = zakai.pathwise(CHAIN, SWITCHES, times=[0.5], probes=[0, 1, 2], tolerance=1e-5)
    steps = [expm((RATES + np.diag((slope - LEVELS / 2) * LEVELS / NOISE**2)) / 4) for slope in 4 * np.diff(Z)]
    p, q, tilt = [0.5, 0.3, 0.2] @ steps[0] @ steps[1], (steps[2] @ steps[3]).sum(1), LEVELS * Z[2] / NOISE**2
    for mu, lam in (found.mu[0], found.lam[0]), found.fields(0.5):
        assert mu == pytest.approx(np.log(p) - tilt, abs=2e-5) and lam == pytest.approx(np.log(q) + tilt, abs=2e-5)


def test_a_long_path_does_not_overflow():
    times = np.linspace(0, 400, 801)
    found = zakai.pathwise(CHAIN, Path(times, 1.5 * times, [LEVELS.tolist()], NOISE), probes=[0, 1, 2])
    assert abs(found.lam).max() > 1000
    assert np.exp(found.mu + found.lam + found.cost) == pytest.approx(found.law.probabilities, abs=1e-9)


@pytest.fixture(scope="module")
def optimum():
    return zakai.pathwise(WELL, DATA, probes=[0.0], tolerance=1e-3)


def test_the_optimal_control_gives_the_smoother_at_the_least_cost(optimum):
    best, smoother = optimum.feedback, zakai.smooth(WELL, DATA, tolerance=1e-5)
    found = zakai.control_cost(WELL, DATA, best.control, best.prior, tolerance=1e-3)
    assert found.cost == pytest.approx(-smoother.log_evidence, abs=1e-3)
    assert found.law.mean == pytest.approx(smoother.law.mean, abs=1e-3 * smoother.law.sd.min())
    assert found.law.sd == pytest.approx(smoother.law.sd, rel=1e-3)


def test_a_perturbed_control_costs_half_its_energy_more(optimum):
    best = optimum.feedback
    found = zakai.control_cost(WELL, DATA, lambda x, t: best.control(x, t) + 0.6 * t, best.prior, tolerance=1e-3)
    assert found.cost - optimum.cost == pytest.approx(0.36 / 6, abs=2e-3)


def test_the_cost_of_a_constant_control():
    """The state is Gaussian, with mean 0.5 + 0.32t and variance 0.25 + 0.64t."""
    model = Diffusion(Box([[-6, 6]]), 0, 0.8, "exp(-x**2/2)")
    found = zakai.control_cost(model, Path([0, 1], [0, 0.9], "x", NOISE), 0.4, "exp(-2*(x - 0.5)**2)", tolerance=1e-5)
    misfit = ((0.25 + 0.16 + 0.32**2 / 3 + 0.57) / 2 - 0.9 * 0.66) / NOISE**2
    assert (found.entropy, found.effort, found.misfit) == pytest.approx((np.log(2) - 0.25, 0.08, misfit), abs=1e-5)


def test_the_optimal_control_of_a_chain():
    optimum = zakai.pathwise(CHAIN, SWITCHES, tolerance=1e-3)
    best = optimum.feedback
    found = zakai.control_cost(CHAIN, SWITCHES, best.factors, best.prior, tolerance=1e-3)
    assert found.cost == pytest.approx(optimum.cost, abs=1e-3)
    assert found.law.probabilities == pytest.approx(optimum.law.probabilities, abs=1e-3)
    for factors in None, lambda t: 1.3 * best.factors(t):
        assert zakai.control_cost(CHAIN, SWITCHES, factors, best.prior).cost > optimum.cost + 0.02


def plane():
    model = Diffusion(Box([[-4, 4]] * 2), ["y - 0.3*x", "-x - y"], [0.6, 0.8], "exp(-x**2 - y**2)")
    solver = Solver(cells=14, degree=4, substeps=2)
    found = zakai.pathwise(model, DATA, probes=[[0.3, -0.2]], solver=solver)
    cost = zakai.control_cost(model, DATA, ["0.3", "-0.2*x"], solver=solver).cost
    return found.space.comm.size, np.r_[found.mu.ravel(), found.lam.ravel(), found.control.ravel(), cost]


def test_two_ranks_agree_with_one():
    shared, found = on_ranks(2, plane)[1]
    assert shared == 2 and found == pytest.approx(plane()[1], abs=1e-7)


def test_the_command_writes_what_loads(tmp_path):
    (tmp_path / "z.csv").write_text("t,z\n0,0\n0.5,0.4\n1,0.3\n")
    (tmp_path / "case.toml").write_text("""
        domain.box = [[-4, 4]]
        model = { drift = ["-x"], sigma = 0.8, prior = "exp(-x**2)" }
        observations = { file = "z.csv", kind = "path", columns = ["z"], h = ["x"], noise = 0.7 }
        pathwise = { control = [0.5] }
        output = { probes = [[0.5]], picture = false }
    """)
    zakai.run_case("pathwise", tmp_path / "case.toml", tmp_path / "out")
    found = zakai.load(tmp_path / "out")
    assert found.summary["given_control"]["effort"] == pytest.approx(0.125)
    assert found.summary["given_control"]["cost"] > found.summary["cost"]
    assert found.tables["probes"]["lambda"][-1] == pytest.approx(0.5 * 0.3 / 0.49)
    assert {"smooth", "controlled"} == set(found.laws) and "pathwise.pvd" in found.summary["files"]


def test_bad_input():
    with pytest.raises(InputError, match="expected a Path"):
        zakai.pathwise(WELL, zakai.Samples(KNOTS, Z, "x", 1))
    with pytest.raises(InputError, match="columns of sigma"):
        zakai.control_cost(WELL, DATA, [1, 2])
    with pytest.raises(InputError, match="negative"):
        zakai.control_cost(CHAIN, SWITCHES, -np.ones((3, 3)))
