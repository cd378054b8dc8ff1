"""Estimates to a tolerance: the choice of the time step and of the number of samples."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from math import ceil, log2, sqrt
from typing import Any

import numpy as np
from mpi4py import MPI

from zakai.errors import Refusal
from zakai.parallel import largest
from zakai.sweeps.ensemble.means import Mean, replicate

REPLICATES, FEWEST = 16, 16  # independent estimates, and the rows that each starts with; half as many on a large space
TIME = 0.45  # the time step's share of the tolerance
PATIENCE = 3600.0  # seconds of work still to do on one estimate, past which it is refused
logger = logging.getLogger("zakai")

Sample = dict[str, Any]
Sampler = Callable[[int, tuple[int, ...]], list[Sample]]
Norms = Mapping[str, Callable[[np.ndarray], Any]]


@dataclass(frozen=True, eq=False)
class Estimate:
    """`replicates` by name, on the first axis, from `samples` in all with each step `split`.

    `error` is the worst bias plus four standard errors.
    """

    replicates: Sample
    error: float = 0.0
    samples: int = 0
    split: int = 1

    @staticmethod
    def exact(values: Sample, error: float = 0.0) -> Estimate:
        return Estimate({name: np.broadcast_to(v, (REPLICATES, *np.shape(v))) for name, v in values.items()}, error)


@dataclass(frozen=True, eq=False)
class Effort:
    """The `tolerance`, and the `most` rows to hold for a split. `samples` and `substeps` fix those choices instead."""

    tolerance: float
    most: Callable[[int], int]
    samples: int | None
    substeps: int | None
    comm: MPI.Comm

    def refine(self, job: Callable[[int], Sample], norms: Norms, what: str) -> tuple[Sample, float]:
        """The limit of `job(split)`, which errs as split⁻², by extrapolation; and the error before that. Collective."""
        split = self.substeps or 1
        coarse = job(split)
        while True:
            began, split = time.perf_counter(), 2 * split
            fine = job(split)
            change = {name: (fine[name] - coarse[name]) / 3 for name in fine}
            error = largest(self.comm, _finite(_sizes(change, norms), what).max())
            if self.substeps or error <= TIME * self.tolerance:
                return {name: fine[name] + change[name] for name in fine}, float(error)
            seconds = largest(self.comm, time.perf_counter() - began)
            self._be_patient(seconds * sqrt(error / self.tolerance), what)
            coarse = fine

    def settle(
        self, sampler: Callable[[int], Sampler], norms: Norms, what: str, seed: tuple[int, ...], split: int = 1
    ) -> Estimate:
        """Means whose bias plus four standard errors is within the tolerance, in each of the `norms`. Collective.

        `sampler(split)(rows, seed)` gives a sample with each step in 2·split parts, and one in `split` parts from the
        same noise. They are extrapolated as in `refine`, and that change counts as the bias.
        The ranks share the replicates.
        """
        split = self.substeps or split
        first = max(ceil((self.samples or 0) / REPLICATES), min(FEWEST, self.most(split) // 4))
        draw, wanted, done = sampler(split), first, 0
        sums: Sample = {}
        while True:
            began, rows = time.perf_counter(), min(2 ** int(log2(wanted - done)), self.most(split))
            blocks = ceil((wanted - done) / rows)
            job = partial(_blocks, draw, rows, blocks, (*seed, split, done))
            new = replicate(self.comm, job, range(REPLICATES))
            sums = {name: np.array([one[name] for one in new]) + (sums[name] if done else 0) for name in new[0]}
            done += rows * blocks
            pace = largest(self.comm, time.perf_counter() - began) / (rows * blocks)

            change = {name: (both[:, 0] - both[:, 1]) / (3 * done) for name, both in sums.items()}
            limit = {name: both[:, 0] / done + change[name] for name, both in sums.items()}
            shifts = {name: Mean.of(change[name]) for name in norms}
            scatter = _finite(4 * _sizes({name: Mean.of(limit[name]).standard_error for name in norms}, norms), what)
            bias = _sizes({name: shift.value for name, shift in shifts.items()}, norms)
            doubt = _sizes({name: shift.standard_error for name, shift in shifts.items()}, norms)
            errors = scatter + _finite(bias, what)
            logger.info(
                "%s: %d samples, split %d: 4 standard errors %s, bias %s", what, REPLICATES * done, split,
                scatter.round(5), bias.round(5),
            )  # fmt: skip
            aim = np.maximum(self.tolerance, scatter if self.samples else 0)
            coarseness = 0 if self.substeps else ((bias - 3 * doubt) / (TIME * aim)).max()
            if coarseness > 1 and (self.samples or errors.max() > self.tolerance):
                factor = min(1.15 * sqrt(((bias - doubt) / (TIME * aim)).max()), 8)
                self._be_patient(pace * done * factor, what)
                split, wanted, done = ceil(split * factor), first, 0
                draw = sampler(split)
                continue
            sure = (bias - 3 * doubt).clip(0) * (not self.substeps)
            excess = (((scatter if self.substeps else errors) - sure) / (self.tolerance - sure).clip(1e-300)).max()
            if self.samples or excess <= 1:
                return Estimate(limit, float(errors.max()), REPLICATES * done, split)
            self._be_patient(pace * done * excess**1.5, what)
            wanted = done + max(ceil(done * min(1.1 * excess**1.6 - 1, 15)), done // 2, FEWEST)

    def _be_patient(self, seconds: float, what: str) -> None:
        if seconds > PATIENCE:
            raise Refusal(
                f"the tolerance would take over {seconds / 3600:.2g} hours for {what}; loosen it, fix the number of "
                "samples, or use more ranks"
            )


def _blocks(draw: Sampler, rows: int, blocks: int, seed: tuple[int, ...], index: int) -> Sample:
    """One replicate's sums over its rows, with the short steps and the long."""
    sums: Sample = {}
    for block in range(blocks):
        fine, coarse = draw(rows, (*seed, index, block))
        sums = {name: rows * np.array([fine[name], coarse[name]]) + sums.get(name, 0) for name in fine}
    return sums


def _sizes(errors: Sample, norms: Norms) -> np.ndarray:
    return np.array([np.max(norm(errors[name]), initial=0) for name, norm in norms.items()])


def _finite(sizes: np.ndarray, what: str) -> np.ndarray:
    if not np.isfinite(sizes).all():
        raise Refusal(f"the filter breaks down in {what}; check the model and the data, or add cells")
    return sizes
