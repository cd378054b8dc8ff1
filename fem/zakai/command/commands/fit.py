"""Fit parameters by maximum likelihood, and smooth at the optimum.

Reads free, and any bounds, from [fit]. Writes the files of `zakai smooth` and fit.png; the estimates and their standard
errors are in summary.json. With observations.id, each series' files begin with series1_, series2_ and so on.
"""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING

from zakai.command.commands import smooth
from zakai.errors import Refusal

if TYPE_CHECKING:
    from zakai.command.case import Case
    from zakai.methods.output.report import Report

GIVES = smooth.GIVES


def run(case: Case, report: Report) -> None:
    from zakai.methods.fit.estimate import fit

    keys = case.table("fit", "free")
    found = fit(case.model, case.series, keys["free"], keys.get("bounds"), solver=case.solver)
    parts = []
    for number, (name, observations) in enumerate(case.series.items(), 1):
        fitted, part = copy.copy(case), report if name is None else copy.copy(report)
        fitted.model, fitted.observations = found.model, observations
        if name is not None:
            part.prefix = f"series{number}_"
            part.summary = {"id": name, "prefix": part.prefix}
        try:
            smooth.run(fitted, part)
        except Refusal as refusal:  # a long fit is not to be lost with it
            raise Refusal(f"the smoother at the optimum failed: {refusal}. The optimum is\n{found!r}") from None
        report.clock = part.clock
        parts.append(part.summary)
    worst = {key: max(summary[key] for summary in (found.summary(), *parts)) for key in ("error_estimate", "unknowns")}
    found.write(report)
    report.summary |= worst | ({} if None in case.series else {"series": parts})
