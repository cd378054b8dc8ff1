"""What users get wrong is refused with its cause, and what they get right is shown plainly."""

import subprocess

import numpy as np
import pytest

import zakai

LINE = zakai.Diffusion([[-3, 3]], "-rate*x", 0.8, "exp(-x**2)", parameters={"rate": 1.5})
CHAIN = zakai.Chain([[-1, 1], [2, -2]])
PATH = zakai.Path([0, 0.2, 0.4], [0, 0.3, 0.2], h="x", noise=0.7)
SENSOR = zakai.Path(h="x", noise=0.7)
METHODS = {
    "filter": {},
    "smooth": {},
    "Filter": {},
    "poincare": {},
    "pathwise": {},
    "control_cost": {},
    "fit": {"free": "rate"},
    "Likelihood": {"free": "rate"},
    "dual": {"terminal": "x"},
    "observability": {"horizon": 1},
    "stability": {"wrong_prior": 1, "horizon": 1},
    "simulate": {"horizon": 1, "step": 0.5},
}


@pytest.mark.parametrize("name", METHODS)
def test_arguments_of_the_wrong_kind(name):
    method, rest = getattr(zakai, name), METHODS[name]
    with pytest.raises(zakai.InputError, match="model: expected a Diffusion or a Chain.*got Path"):
        method(PATH, LINE, **rest)
    with pytest.raises(zakai.InputError, match="observations: expected Samples or a Path"):
        method(LINE, np.zeros(3), **rest)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: zakai.eigen(PATH), "model: expected"),
        (lambda: zakai.condition([[-3, 3]], 1), "model: expected"),
        (lambda: zakai.filter(LINE, PATH, solver={"cells": 3}), "solver: expected a Solver"),
        (lambda: zakai.filter(LINE, PATH, expectations=["x"]), "expectations: expected entries by name"),
        (lambda: zakai.observability(LINE, SENSOR, 1, measures="x"), "measures: expected entries by name"),
        (lambda: zakai.Chain([[0, 1], [1, 0]], parameters=[1]), "parameters: expected entries by name"),
        (lambda: zakai.Chain([[0.9, 0.1], [0.2, 0.8]]), "rates: the rows sum to 1"),
        (lambda: zakai.observability(CHAIN, zakai.Path(h=[1, 2]), 1), r"h: .* write \[\[1, 2\]\]"),
        (lambda: zakai.observability(zakai.Diffusion([[-3, 3]], "-x", 0, "exp(-x**2)"), SENSOR, 1), "sigma: it is 0"),
        (lambda: zakai.dual(LINE, SENSOR, "x", 1, probes=[99]), "probes: .* far beyond the box"),
        (lambda: zakai.control_cost(LINE, PATH, initial=1), "^initial: 1 does not decay"),
    ],
)
def test_the_argument_at_fault_is_named(call, message):
    with pytest.raises(zakai.InputError, match=message):
        call()


@pytest.mark.parametrize("model", [LINE, CHAIN], ids=["line", "chain"])
def test_a_second_law_of_0(model):
    with pytest.raises(zakai.InputError, match="^wrong_prior: it is 0"):
        zakai.stability(model, SENSOR, wrong_prior=0, horizon=0.2)
    with pytest.raises(zakai.InputError, match="^other_prior: it is 0"):
        zakai.observability(model, SENSOR, 0.1, other_prior=0, tolerance=0.1)
    with pytest.raises(zakai.InputError, match="^initial: it is 0"):
        zakai.control_cost(model, PATH, initial=0)


@pytest.mark.parametrize("drift", ["x**3 - x", "-x**2"])
def test_a_drift_that_explodes(drift):
    data = zakai.Samples([0, 0.5, 1], [0, 0.3, 0.2], h="x", noise=0.7)
    with pytest.raises(zakai.Refusal, match="to infinity in a finite time"):
        zakai.filter(zakai.Diffusion([[-3, 3]], drift, 0.8, "exp(-x**2)"), data, times=[2])


def test_a_steep_outward_drift_widens_the_box():
    law = zakai.filter(LINE.replace(parameters={"rate": -3}), times=[1]).law
    assert law.sd[-1, 0] == pytest.approx(np.sqrt(0.5 * np.exp(6) + 0.64 * np.expm1(6) / 6), rel=0.01)


def test_a_chain_that_never_jumps():
    frozen = zakai.Chain(np.zeros((2, 2)), [0.25, 0.75])
    law = zakai.filter(frozen, zakai.Samples([0, 3.5], [0.5, 0.5], h="x", noise=0.8)).law
    assert law.mean[:, 0] == pytest.approx(0.75)


def test_a_running_weight_that_forbids_every_place():
    with pytest.raises(zakai.Refusal, match="^running: the condition is impossible"):
        zakai.condition(LINE, 1, running="where(x**2 < 0, 0, -inf)")


def test_the_last_density_between_absorbing_walls():
    """The future is 1 there, and its projection on functions that vanish at the walls must not ripple the density."""
    room = zakai.Polygon([[0, 0], [2, 0], [2, 1], [0, 1]])
    model = zakai.Diffusion(room, [0.7, 0], 0.6, "exp(0.7*x/0.36)*sin(pi*x/2)*sin(pi*y)", boundary="absorbing")
    blind = zakai.Samples([0, 0.5], [0, 0], h=0, noise=1)
    for law in zakai.condition(model, 0.5, times=[0.5]).law, zakai.smooth(model, blind, times=[0.8]).law:
        for time in law.times[law.times > 0]:
            density = law.function(time)
            x, y, _ = density.function_space.tabulate_dof_coordinates().T
            rate, k = 0.7 / 0.36, np.pi / 2
            mass = k * (np.exp(2 * rate) + 1) / (rate**2 + k**2) * 2 / np.pi
            exact = np.exp(rate * x) * np.sin(k * x) * np.sin(np.pi * y) / mass
            assert abs(density.x.array - exact).max() < 0.01 * exact.max()


def test_descriptions_say_what_they_hold():
    assert repr(LINE) == "<Diffusion on a Box in 1D, drift '-rate*x', sigma 0.8, prior 'exp(-x**2)', rate = 1.5>"
    assert repr(CHAIN) == "<Chain of 2 states, prior 1.0>"
    assert repr(PATH) == "<Path: 3 rows, t = 0 to t = 0.4, h 'x', noise 0.7>"


def test_columns_may_stand_beside_a_likelihood_and_rates_are_printed(tmp_path):
    (tmp_path / "data.csv").write_text("t,seen\n0,1\n")
    (tmp_path / "case.toml").write_text("""
        model.rates = [[0, 0], [0.75, -0.75]]
        observations = { file = "data.csv", columns = ["seen"], log_likelihood = "-seen*x" }
    """)
    summary = zakai.run_case("filter", tmp_path / "case.toml", tmp_path / "out", {"output.picture": False})
    assert summary["log_evidence"] == pytest.approx(np.log((1 + np.exp(-1)) / 2))
    line = ["zakai", "eigen", "case.toml", "--out", "out", "--set", "output.picture=false"]
    assert subprocess.run(line, cwd=tmp_path, capture_output=True, text=True).stdout.startswith("rates: 0.75\n")
