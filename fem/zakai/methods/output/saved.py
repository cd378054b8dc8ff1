"""What every result that fills a folder has in common."""

import os
from typing import Any

from zakai.methods.output.report import Report
from zakai.operators.space import Space


class Saved:
    """A result that fills a folder. `error_estimate` is in the units of the tolerance."""

    space: Space
    error_estimate: float
    ranks: int
    seconds: float

    @property
    def unknowns(self) -> int:
        return int(self.space.size)

    def summary(self) -> dict[str, Any]:
        """The figures of summary.json."""
        return {name: getattr(self, name) for name in ("error_estimate", "unknowns", "ranks", "seconds")}

    def write(self, report: Report) -> None:
        """Add the tables, fields, pictures and figures to a report. Collective."""
        report.summary |= self.summary()

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the folder that the command would, for `zakai.load`. Collective."""
        with Report(folder) as report:
            self.write(report)
