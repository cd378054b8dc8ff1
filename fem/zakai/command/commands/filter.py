"""The law of the state at each time, given the data up to then.

Writes filter.csv, diagnostics.csv, filter.png and filter.pvd, with the log-evidence in summary.json.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from zakai.command.case import Case
    from zakai.methods.output.report import Report

GIVES = ("times", "probes", "expectations")


def run(case: Case, report: Report) -> None:
    from zakai.methods.filtering import filter

    posterior = filter(case.model, case.observations, **case.requests)
    posterior.write(report, case.observations)
