"""The command, as a user runs it."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from scipy.linalg import expm
from scipy.stats import norm

import zakai
from zakai.command import schema
from zakai.command.commands import givers

CHAIN = """
[model]
rates = [[-0.3, 0.3], [0.8, -0.8]]
prior = [0.25, 0.75]
[observations]
file = "data.csv"
time = "when"
time_unit = "hour"
columns = ["value"]
h = [[-1, 2]]
noise = 0.9
[simulate]
horizon = 5
step = 0.5
"""
DATA = "When;Value\n2024-05-01 12:00+02:00;0,5\n2024-05-01 13:30+02:00;-1,25\n"


def command(*arguments, ranks=1, program=("zakai",)):
    launcher = ["mpirun", "-n", str(ranks)] if ranks > 1 else []
    return subprocess.run([*launcher, *program, *arguments], capture_output=True, text=True, timeout=120)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "chain.toml").write_text(CHAIN)
    (tmp_path / "data.csv").write_text(DATA)
    return tmp_path


def test_help_loads_nothing_heavy():
    done = command(
        "--help", program=[sys.executable, "-X", "importtime", "-c", "from zakai.command.main import *; main()"]
    )
    assert done.returncode == 0 and "simulate" in done.stdout
    assert "argparse" in done.stderr and "numpy" not in done.stderr and "mpi4py" not in done.stderr
    assert command("--version", ranks=2).stdout == f"zakai {zakai.__version__}\n"


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_chain_with_dates(ranks):
    done = command("filter", "chain.toml", "--out", "out", "--set", "observations.noise=0.7", ranks=ranks)
    assert done.returncode == 0 and done.stdout.count("log evidence") == 1
    first = [0.25, 0.75] * norm.pdf(0.5, [-1, 2], 0.7)
    second = first @ expm(1.5 * np.array([[-0.3, 0.3], [0.8, -0.8]])) * norm.pdf(-1.25, [-1, 2], 0.7)
    result = zakai.load("out")
    law, summary = result.laws["filter"], result.summary
    np.testing.assert_allclose(law.probabilities, [first / first.sum(), second / second.sum()], atol=1e-6)
    assert law.times.tolist() == [0, 1.5] and str(law.to_pandas().index[1]) == "2024-05-01 11:30:00+00:00"
    assert summary["log_evidence"] == pytest.approx(np.log(second.sum()), abs=1e-6)
    assert (summary["ranks"], summary["case"]["observations"]["noise"]) == (ranks, 0.7)
    assert sorted(os.listdir("out")) == ["diagnostics.csv", "filter.csv", "filter.png", "summary.json"]


def test_a_request_that_the_command_does_not_meet_is_named():
    done = command("filter", "chain.toml", "--out", "out", "--set", "output.paths=3", "--set", "output.seed=1")
    assert done.returncode == 0
    assert "filter does not use output.paths; these commands do: condition, eigen, fit, smooth\n" in done.stdout
    assert zakai.load("out").summary["unused"] == {"output.paths": ["condition", "eigen", "fit", "smooth"]}
    keys = {"output.paths": 3, "output.expectations": {"one": [0, 1]}, "output.picture": False}
    assert "unused" not in zakai.run_case("smooth", "chain.toml", "out", keys) and "paths" in zakai.load("out").tables
    summary = zakai.run_case("simulate", "chain.toml", "out", keys | {"output.paths": 0, "output.times": 0})
    assert set(summary["unused"]) == {"output.expectations", "output.times"}
    assert list(zakai.run_case("eigen", "chain.toml", "out", {"output.times": 1})["unused"]) == ["output.times"]


def test_a_horizon_is_a_time_and_may_be_0():
    keys = {"model.start": -2, "condition.horizon": 0, "condition.end": 1, "output.picture": False}
    chance = ([0.25, 0.75] @ expm(2 * np.array([[-0.3, 0.3], [0.8, -0.8]])))[1]
    assert zakai.run_case("condition", "chain.toml", "out", keys)["log_evidence"] == pytest.approx(np.log(chance))


def test_every_output_key_is_a_setting_or_has_its_commands():
    assert {key for key in schema.tables()["output"] if not givers(key)} == {"fields", "picture", "seed"}


def test_the_starter_case_runs(folder):
    assert [command("init").returncode for _ in range(2)] == [0, 2]
    done = command("smooth", "case.toml", "-o", "out", "--quiet")
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    laws = zakai.load("out").laws
    assert laws["smooth"].times[-1] == 32 and laws["smooth"].sd.mean() < laws["filter"].sd.mean() < 0.5
    zakai.run_case("filter", "case.toml", "out", {"output.fields": 2, "output.picture": False})
    files = {str(file.relative_to(folder / "out")) for file in folder.glob("out/**/*.*")}
    fields = {"filter.pvd", "fields/filter_0000.vtu", "fields/filter_0001.vtu"}
    assert files == {"summary.json", "filter.csv", "diagnostics.csv", *fields}


def test_simulated_data_are_ready_for_the_filter(folder):
    keys = {"model.start": "2024-01-01T00:00Z", "observations.noise": 0.05, "observations.columns": ["-y"]}
    with pytest.raises(zakai.InputError, match="would replace data.csv"):
        zakai.run_case("simulate", "chain.toml", ".", keys)
    assert (folder / "data.csv").read_text() == DATA
    keys["observations.file"] = "out/data.csv"
    zakai.run_case("simulate", "chain.toml", "out", keys)
    truth = zakai.load("out").tables["truth"]
    zakai.run_case("filter", "chain.toml", "out", keys)
    table = zakai.load("out").tables["filter"]
    assert len(table["t"]) >= 10 and (folder / "out/data.csv").exists()
    np.testing.assert_allclose(table["p_1"], truth["x"][np.searchsorted(truth["t"], table["t"])], atol=1e-9)


def test_bad_input_is_named_once():
    done = command("filter", "chain.toml", "-o", "out", "--set", "observations.columns=depth", ranks=3)
    assert done.returncode == 2 and not os.path.exists("out")
    assert done.stderr == "zakai: chain.toml: data.csv, line 1: no column 'depth'; choose from Value, When\n"


BROKEN = """
import builtins, sys
from mpi4py import MPI
from zakai.command import main
from zakai.command.commands import filter

error = getattr(builtins, sys.argv.pop())
def run(case, report):
    report.table("filter", {"t": [0]})
    if MPI.COMM_WORLD.rank == 1:
        raise error("the cause")
    MPI.COMM_WORLD.Barrier()
filter.run = run
main.main()
"""


@pytest.mark.parametrize(("error", "message"), [("MemoryError", "out of memory"), ("KeyError", "the cause")])
def test_a_failure_on_one_rank_ends_all(folder, error, message):
    before = zakai.run_case("filter", "chain.toml", "out"), (folder / "out/filter.csv").read_text()
    done = command("filter", "chain.toml", "-o", "out", error, ranks=2, program=[sys.executable, "-c", BROKEN])
    assert done.returncode == 3 and done.stderr.count(message) == 1 and "Traceback" not in done.stderr
    assert (json.loads((folder / "out/summary.json").read_text()), (folder / "out/filter.csv").read_text()) == before


LIMITED = """
import resource
from mpi4py import MPI
from zakai.command import main
from zakai.methods import filtering, results

write = results.Posterior.write
def limited(*arguments):
    resource.setrlimit(resource.RLIMIT_FSIZE, (60, 60))
    write(*arguments)
results.Posterior.write = limited
main.main()
"""


def test_a_write_that_finds_no_room_ends_all_ranks(folder):
    before = zakai.run_case("filter", "chain.toml", "out")
    done = command("filter", "chain.toml", "-o", "out", ranks=2, program=[sys.executable, "-c", LIMITED])
    assert done.returncode == 3 and done.stderr.count("cannot write the result") == 1
    assert zakai.load("out").summary == before and len(os.listdir("out")) == 4


def test_positions_come_back_in_degrees(folder):
    ring = [[10, 45], [10.1, 45], [10.1, 45.1], [10, 45.1], [10, 45]]
    (folder / "lake.geojson").write_text(json.dumps({"type": "Polygon", "coordinates": [ring]}))
    (folder / "data.csv").write_text("t,lat,lon\n0,45.06,10.04\n1,NA,NA\n")
    (folder / "lake.toml").write_text(
        'domain.file = "lake.geojson"\nmodel.sigma = 0.3\n'
        'observations = { file = "data.csv", position = ["lon", "lat"], noise = 0.7 }'
    )
    zakai.run_case("filter", "lake.toml", "out", {"solver.tolerance": 0.05})
    table = zakai.load("out").tables["filter"]
    np.testing.assert_allclose([table["longitude"], table["latitude"]], [[10.04] * 2, [45.06] * 2], atol=4e-4)
