"""The dual problem's files, and what it refuses."""

import meshio
import numpy as np
import pytest

import zakai
from test_dual import CHAIN, HORIZON, SENSOR, WELL, F, H, observed

CASE = """
domain.box = [[-3, 3]]
model = { drift = ["-x"], sigma = 0.8, prior = "exp(-2*x**2)" }
observations = { file = "z.csv", kind = "path", columns = ["z"], h = ["tanh(x)"], noise = 0.6 }
dual = { terminal = "x", steps = 2 }
output = { times = [1.1], probes = [[0.5], [-0.2]] }
solver.tolerance = 0.05
"""


def test_the_command_follows_given_data_and_writes_its_fields(tmp_path):
    (tmp_path / "case.toml").write_text(CASE)
    (tmp_path / "z.csv").write_text("t,z\n1,2\n1.25,2.4\n1.5,2.1\n")
    zakai.run_case("dual", tmp_path / "case.toml", tmp_path / "out")
    loaded = zakai.load(tmp_path / "out")
    table, probes, summary = loaded.tables["dual"], loaded.tables["probes"], loaded.summary
    assert table["t"].tolist() == [1, 1.1, 1.25, 1.5] and table["z_0"] == pytest.approx([2, 2.16, 2.4, 2.1])
    assert probes["state"][:2] == pytest.approx(summary["state_at_start"])
    assert (
        probes["state"][-2:] == pytest.approx([0.5, -0.2]) and table["control_0"][0] == summary["control_at_start"][0]
    )
    assert 0 < summary["standard_errors"]["cost"] < summary["error_estimate"] < 0.05
    field = meshio.read(tmp_path / "out/fields/dual_0003.vtu")
    x, data = field.points[:, 0], field.point_data
    assert data["state"] == pytest.approx(x) and {"dual.png", "dual.pvd"} <= set(summary["files"])
    assert data["costate"] == pytest.approx(2 * data["filter"] * (x - table["mean"][-1]), abs=0.02)


def test_a_result_is_saved_and_loaded(tmp_path):
    found = zakai.dual(CHAIN, observed(), F, control=lambda t: 0.2 * t, steps=4)
    found.save(tmp_path)
    loaded = zakai.load(tmp_path)
    assert loaded.tables["probes"]["state"].reshape(5, 3) == pytest.approx(found.state)
    assert loaded.tables["dual"]["control_0"] == pytest.approx(0.2 * found.times, abs=1e-9)
    assert loaded.summary["mean_squared_error"] == found.mean_squared_error and "cost" in repr(found)
    assert found.to_pandas()["estimator"].tolist() == found.estimator.tolist()


@pytest.mark.parametrize(
    "model, asked",
    [
        (CHAIN, {"steps": 10**9}),
        (WELL, {"steps": 10**5}),
        (WELL, {"solver": zakai.Solver(cells=100_000, degree=4)}),
        (CHAIN, {"steps": 0, "solver": zakai.Solver(substeps=10**6)}),
    ],
)
def test_a_request_too_large_for_memory_is_refused_with_its_size(model, asked):
    with pytest.raises(zakai.Refusal, match=r"would need [\d.e+]+ GB"):
        zakai.dual(model, zakai.Path(h="x"), "x", 1, **asked)


def test_a_tolerance_that_sampling_cannot_reach_is_refused():
    with pytest.raises(zakai.Refusal, match="hours"):
        zakai.dual(CHAIN, SENSOR, F, HORIZON, steps=0, tolerance=1e-8)


@pytest.mark.parametrize(
    "asked, naming",
    [
        ({"sensor": zakai.Samples(h="x", noise=1)}, "kind"),
        ({"model": zakai.Diffusion(zakai.Box([[0, 1]]), sigma=1, boundary="absorbing"), "terminal": "x"}, "boundary"),
        ({"model": CHAIN.replace(prior=[0, 0, 0])}, "prior"),
        ({"horizon": None}, "horizon"),
        ({"horizon": -1}, "horizon"),
        ({"sensor": zakai.Path([0, 0.5], [0, 1], [H])}, "horizon: the data run"),
        ({"sensor": zakai.Path([0, 0.5, 1], [0, np.nan, 1], [H])}, "missing at"),
        ({"terminal": "w"}, "terminal"),
        ({"terminal": [1, 2]}, "terminal"),
        ({"times": [2]}, "times"),
        ({"times": [0.5], "steps": 0}, "times"),
        ({"steps": 1.5}, "steps"),
        ({"samples": 0}, "samples"),
        ({"probes": [[0, 1]]}, "probes"),
        ({"probes": [5]}, "probes"),
        ({"control": "x"}, "cannot see"),
        ({"control": ["t", "t"]}, "control"),
        ({"control": lambda t: [1, 2]}, "control"),
        ({"control": "linear", "innovation": True}, "innovation"),
        ({"control": "t", "feedback": "t"}, "feedback"),
        ({"feedback": "m"}, "unknown name 'm'"),
        ({"feedback": "t", "means": {"t": "x"}}, "means"),
        ({"means": {"m": "x"}}, "means"),
        ({"feedback": lambda filters: 1.0}, "a row a filter"),
        ({"feedback": lambda filters: np.inf * filters.mean(H)}, "not finite"),
    ],
)
def test_bad_input_is_named(asked, naming):
    with pytest.raises(zakai.InputError, match=naming):
        zakai.dual(**{"model": CHAIN, "sensor": zakai.Path(h="x"), "terminal": F, "horizon": 1, "steps": 2} | asked)
