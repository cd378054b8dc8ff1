"""Run a command on a case, into a result folder."""

import os
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mpi4py import MPI

from zakai.command.case import Case
from zakai.command.commands import commands
from zakai.errors import InputError, suggest
from zakai.methods.report import Report
from zakai.parallel import on_root

CHECKPOINT = ".zakai-checkpoint"


def run_case(
    command: str,
    path: str | os.PathLike[str],
    out: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    *,
    resume: bool = False,
    progress: bool = False,
) -> dict[str, Any]:
    """Do what `zakai COMMAND path --out out` does, and return the summary. Collective.

    `overrides` replace single keys: {"solver.tolerance": 1e-3}. `zakai.load(out)` reads the tables back.
    """
    if command not in commands():
        raise InputError(f"unknown command '{command}'; {suggest(command, commands())}")
    began, case, checkpoint = time.perf_counter(), Case(path, overrides), Path(out, CHECKPOINT)
    case.running = {"progress": progress, "checkpoint": checkpoint, "resume": resume}
    output = case.table("output")
    with case.named():
        coast = case.coast
    with Report(out, case.inputs, coast, output.get("fields"), output.get("picture", True)) as report, case.named():
        report.summary["command"] = command
        commands()[command].run(case, report)
        report.summary |= {
            "ranks": MPI.COMM_WORLD.size,
            "seconds": time.perf_counter() - began,
            "seed": case.seed,
            "case_file": case.path.name,
            "case": case.tables,
        }
    on_root(MPI.COMM_WORLD, lambda: shutil.rmtree(checkpoint, ignore_errors=True))
    return report.summary
