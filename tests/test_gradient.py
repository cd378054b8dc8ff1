"""The backward sweep's gradient, against differences of the log-likelihood and against exact answers."""

import numpy as np
import pytest
from ranks import on_ranks

import zakai
from zakai import Box, By, Chain, Diffusion, Likelihood, Path, Point, Polygon, Samples, Solver
from zakai.operators import adjoint

RNG = np.random.default_rng(3)
TIMES = np.cumsum(RNG.uniform(0.1, 0.5, 14))
EVEN = 0.3 * np.arange(14)
WALK = 0.4 * np.cumsum(RNG.normal(size=(14, 2)), 0).clip(-3, 3)
SPARSE = np.where([[i % 4 == 1, i % 5 == 1] for i in range(14)], np.nan, WALK)
COLUMNS = {"wind": RNG.choice([0.5, 1.0, 1.7], 14), "grade": RNG.choice(["A", "B"], 14), "count": RNG.poisson(2, 14)}
VALUES = {"a": 0.8, "s": 0.7, "m": 0.3, "g": 1.2, "r": 0.5, "nu": 4.0, "rho": 0.3}
PRIOR, PLANE = "exp(-(x - m)**2/0.8)", "exp(-((x - m)**2 + y**2)/0.8)"


def line(drift="-a*x + 0.4", sigma="s*(1 + 0.2*tanh(x))", prior=PRIOR, **keys):
    return Diffusion(Box([[-4, 5]]), [drift], sigma, prior, parameters=VALUES, **keys)


def plane(domain, drift=("0.6*y - a*x", "-0.5*y - 0.3*x"), sigma=(("s", 0), (0.2, 0.6)), **keys):
    return Diffusion(domain, drift, sigma, PLANE, parameters=VALUES, **keys)


def chain(first="a", **keys):
    return Chain([[0, first, 0.2], ["s", 0, "a*s"], [0.1, 1.3, 0]], ["m", 0.5, 0.4], parameters=VALUES, **keys)


def samples(times=TIMES, **keys):
    return Samples(times, WALK[:, 0], "g*x", "r", columns=COLUMNS, **keys)


def positions(times=TIMES, **keys):
    return Samples(times, SPARSE, ["g*x", "y"], ["r", By("grade", {"A": "r", "B": 0.7})], columns=COLUMNS, **keys)


def path():
    return Path(TIMES, np.cumsum(WALK[:, 0]) / 3, "g*x", "r")


def strip(drift=None, sigma="s"):
    """A channel so long that the law fills little of it."""
    domain = Polygon([[-2.5, -2], [150, -2], [150, 2], [-2.5, 2]])
    return plane(domain, drift, sigma), positions(), Solver(1e-4, cells=[150, 4], degree=3)


SQUARE, KITE = Box([[-4, 4], [-4, 4]]), Polygon([[-2.5, -2], [2.5, -2.2], [2, 2.4], [-2, 2]])
LINE, GRID, MESH = Solver(cells=12, degree=5, substeps=2), Solver(cells=[9, 9], degree=4), Solver(cells=7, degree=3)
CASES = {
    "line, even times": lambda: (line(), samples(EVEN), LINE),
    "line, uneven times": lambda: (line(), samples(), LINE),
    "line, shared times": lambda: (line(start=-0.4), samples(np.round(TIMES)), LINE),
    "line, only a scale": lambda: (line("-0.5*s**2*x", "s"), samples(), LINE),
    "line, stiff": lambda: (line(), samples(), Solver(cells=300, degree=4)),
    "line, absorbing": lambda: (line("a", boundary="absorbing"), samples(), LINE),
    "line, periodic": lambda: (line("a*sin(2*pi*x/9)", "s", boundary="periodic"), samples(), LINE),
    "line, point start": lambda: (line(prior=Point(0.2), start=-0.5), samples(), LINE),
    "line, seasons": lambda: (line("-a*x + sin(2*t)"), samples(), LINE),
    "line, jump in time": lambda: (line("-x*where(t < 2, a, 2*a)"), samples(), LINE),
    "line, covariate": lambda: (line("-a*x + wind", "s*wind"), samples(), LINE),
    "line, covariate as a scale": lambda: (line(0, "s*wind**a"), samples(), LINE),
    "line, jump in space": lambda: (line(), Samples(TIMES, WALK[:, 0], "where(x < 0.3, g*x, 2*x)", "r"), LINE),
    "line, callables": lambda: (line(lambda x, a: -a * x[0]), Samples(TIMES, WALK[:, 0], lambda x, g: g * x[0], 1), LINE),
    "line, counts": lambda: (line(), Samples(TIMES, log_likelihood="count*g*x - r*exp(g*x)", columns=COLUMNS), LINE),
    "line, noise by state": lambda: (line(), Samples(TIMES, WALK[:, 0], "x", "r*exp(g*x/9)"), LINE),
    "line, path": lambda: (line(), path(), LINE),
    "box": lambda: (plane(SQUARE), positions(degrees_of_freedom="nu", correlation="rho"), GRID),
    "box, only a scale": lambda: (plane(SQUARE, None, "s", boundary="reflecting"), positions(correlation="rho"), GRID),
    "box, path": lambda: (plane(SQUARE), path(), GRID),
    "mesh": lambda: (plane(KITE), positions(), MESH),
    "mesh, absorbing": lambda: (plane(KITE, boundary="absorbing"), positions(EVEN), MESH),
    "windows": lambda: strip(["0.3 - a*tanh(x)", "0.1"]),
    "windows, only a scale": strip,
    "chain": lambda: (chain(), samples(), None),
    "chain, even times": lambda: (chain(), Samples(EVEN, WALK[:, 0], [["-g", 0, 1]], [["r", 0.4, 0.6]]), None),
    "chain, covariate": lambda: (chain("a*wind"), samples(), None),
    "chain, path": lambda: (chain(), path(), Solver(substeps=3)),
}


def likelihood_of(model, data, solver):
    fields = (*model.coefficients, model.prior, *data.fields)
    used = {name for field in fields for name in getattr(field, "names", ())}
    return Likelihood(model, data, [name for name in VALUES if name in used], solver=solver)


def differences(function, point, step=1e-4):
    return np.array([(function(point + e) - function(point - e)) / (2 * step) for e in step * np.eye(len(point))])


@pytest.mark.parametrize("name", CASES)
def test_the_gradient_matches_differences(name):
    likelihood = likelihood_of(*CASES[name]())
    expected = differences(likelihood, likelihood.start)
    assert abs(expected).min() > 1e-3
    np.testing.assert_allclose(likelihood.gradient(likelihood.start), expected, rtol=2e-5, atol=2e-5)
