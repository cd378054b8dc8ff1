"""Advance measures by e^(tQᵀ) and functions by e^(tQ), with whichever series is cheapest."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from math import ceil, log, log2
from typing import Any

import numpy as np

from zakai.errors import Refusal
from zakai.operators.generator import Generator
from zakai.operators.matrix import DIRECT_3D, Inverse, Matrix
from zakai.operators.rest import Rest
from zakai.operators.series import Series, coefficients, polynomial, rational, uniformised
from zakai.operators.sliced import Sliced

DIGITS = 28.0  # e-folds that one step of a series can resolve above rounding
PATIENCE = 4 * 3600  # seconds of estimated work on one gap
FACTORISATIONS = 6  # kept at once; 3 of a large system
SINGLE = 13.0  # the depth up to which single precision serves for the generator's entries
COMPILE = 0.01  # seconds of sparse products that repay loading the compiled kernel


class Propagator:
    """e^(tQ) to within e^(−depth), as a fixed series in sparse products or solves. Its rounding errors are local.

    `surprise` is how many more e-folds the result must resolve, because data will magnify its tail that much;
    one step makes at most a `part` of that tail.
    `steps` is how often the propagator will be used, which set-up costs are weighed against.
    """

    def __init__(
        self, generator: Generator, depth: float, steps: int = 1, options: Mapping[str, Any] | None = None
    ) -> None:
        self.generator, self.depth, self._steps, self._options = generator, depth, steps, options
        self._plans: dict[tuple[float, ...], tuple[Series, float]] = {}
        self._spans: dict[tuple[int, int, int], Series] = {}
        self._inverses: dict[float, Inverse] = {}
        self._kernels: dict[bool, Any] = {}
        self.compiled = False  # whether a long job of many such propagators has repaid the compiled kernel
        self._ladder = 4  # the ratio of one pole to the next
        self._whole: tuple[Propagator, np.ndarray] | None = None

    @property
    def bulk(self) -> int:
        """About the unknowns, of seven entries each, for which it holds a matrix or a factorisation."""
        generator, count = self.generator, len(self._inverses)
        return count * generator.matrix.entries // 7 if generator.mass else generator.size * max(count, 1)

    def within(self, keep: np.ndarray) -> Propagator:
        """For the state that is killed on leaving a mask of nodes, to be used for a while. Collective."""
        part = Propagator(self.generator.restrict(keep), self.depth, self._steps // 20 + 1, self._options)
        part.compiled, part._whole, part._ladder = not self.generator.mass, (self, keep), 16
        return part

    def plan(self, time: float, surprise: float = 0.0, part: float = 1.0) -> tuple[Series, float]:
        """The series for a gap, and a rough cost in seconds. Gaps within 19% of each other share one."""
        grain = 2 if surprise < 8 else 4
        surprise = grain * ceil(surprise / grain)
        # Beyond what one step can resolve, the error must be small beside the tail itself, which grows by `rise`.
        rise = 4 * ceil(surprise * part / 4) if part < 1 else surprise
        key = ceil(4 * log2(time)), surprise, rise * (self.depth + surprise > DIGITS)
        if key not in self._plans:
            self._plans[key] = self._choose(2 ** (key[0] / 4), *key[1:])
        return self._plans[key]

    def _choose(self, time: float, surprise: float, rise: float) -> tuple[Series, float]:
        generator, spectrum, n = self.generator, self.generator.spectrum, self.generator.size
        entries = generator.matrix.entries
        product = 4e-10 * entries + (1e-6 if self.compiled else 8e-6)
        pieces = ceil(rise / 12) + (not rise)
        if not generator.dimension:
            series = uniformised(spectrum, time, self.depth + surprise)
            return series, series.work * product

        def explicit() -> tuple[Series, float]:
            depth = (self.depth**0.5 + (rise / pieces) ** 0.5) ** 2 if rise else self.depth + surprise
            series = polynomial(spectrum, time, depth + log(pieces), pieces)
            return series, series.work * product

        def implicit() -> tuple[Series, float]:
            if generator.dimension == 3 and n > DIRECT_3D:
                solve, factor = 400 * product, 50 * product
            else:
                fill = entries + (0, 12 * n * log2(n), 30 * n ** (4 / 3))[generator.dimension - 1]
                solve, factor = 8e-10 * fill + 3e-5, 4e-10 * fill**2 / n + 2e-3
            depth = self.depth + (rise / pieces + log(pieces) if rise else surprise)  # the tail may rise far less
            series = rational(spectrum, time, depth, pieces, self.depth, self._ladder, rise=rise)
            return series, series.work * solve + 3 * factor / self._steps

        fewest = (spectrum.decay * time * pieces * self.depth) ** 0.5  # terms of a polynomial
        if generator.mass is not None or (fewest > 1000 and implicit()[1] < fewest * product):
            return implicit()
        found = explicit()
        return min(found, implicit(), key=lambda option: option[1]) if found[0].work > 80 * pieces else found

    def advance(
        self, vectors: np.ndarray, time: float, forward: bool, surprise: float = 0.0, part: float = 1.0
    ) -> np.ndarray:
        """A measure moved forward, or a function moved back, by `time`; or each row of an array. Collective."""
        if time == 0 or self.generator.spectrum.decay == 0:
            return vectors
        series, seconds = self.plan(time, surprise, part)
        weights, comm = coefficients(series, time), self.generator.matrix.comm
        pays = seconds * self._steps > COMPILE
        apply = self._summation(series, forward, vectors.ndim == 1 and (pays or self.compiled))
        rest = Rest(self.generator, self.depth + surprise, series.substeps, forward) if series.substeps > 16 else None
        for done in range(1, series.substeps + 1):
            vectors = apply(weights, vectors)
            if rest and (settled := rest.reached(vectors, done)) is not None:
                return settled
            if seconds > PATIENCE * comm.size and done * seconds > 60 * series.substeps:
                raise Refusal(
                    f"a gap of {time:.6g} needs {series.work:.2g} operations on {self.generator.size} unknowns, "
                    "as the model is that much faster; loosen the tolerance, or shorten the gap"
                )
        return vectors

    def through(self, vector: np.ndarray, times: np.ndarray, span: float, forward: bool, surprise: float) -> Any:
        """A row for each of rising `times`, at most `span` times apart, from one series; None if that does not pay."""
        key = ceil(log2(times[-1])), ceil(surprise / 2), ceil(log2(span))
        if (
            self.depth + surprise > DIGITS
            or self.generator.spectrum.decay == 0
            or not (single := self.plan(times[-1] / len(times))[0]).pole
        ):
            return None
        if key not in self._spans:
            depth = self.depth + 2 * key[1]
            self._spans[key] = rational(
                self.generator.spectrum, 2.0 ** key[0], depth, 1, self.depth, self._ladder, 2.0 ** key[2] * 1.7
            )
        series = self._spans[key]
        if series.substeps > 1 or series.terms > single.work * len(times):
            return None
        terms = [vector, *islice(self.terms(series, vector, forward), series.terms - 1)]
        return np.array([coefficients(series, time) for time in times.tolist()]) @ terms

    def kernel(self, forward: bool) -> Any:
        """Q or its transpose for the compiled loops, or None if they do not suit it. Collective."""
        if forward not in self._kernels and self._whole:
            whole = self._whole[0].kernel(forward)
            self._kernels[forward] = whole and whole.within(self._whole[1])
        if forward not in self._kernels:
            single = (
                self.depth < SINGLE and self.generator.dimension > 1 and 1e-15 < self.generator.spectrum.decay < 1e30
            )
            kernel = Sliced(self.generator.matrix, forward, single)
            self._kernels[forward] = kernel if kernel.fits else None
        return self._kernels[forward]

    def _summation(self, series: Series, forward: bool, heavy: bool) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
        if heavy and not series.pole and (kernel := self.kernel(forward)):
            return lambda weights, vector: kernel.sum(series, weights, vector)

        def apply(weights: np.ndarray, vectors: np.ndarray) -> np.ndarray:
            result = weights[0] * vectors
            for weight, term in zip(weights[1:], self.terms(series, vectors, forward)):
                result += weight * term
            return result

        return apply

    def operator(self, series: Series, forward: bool) -> Callable[[np.ndarray], np.ndarray]:
        """The series' X on functions, or its transpose on measures."""
        matrix, mass = self.generator.matrix, self.generator.mass
        if not series.pole:
            return matrix.T if forward else matrix
        inverse, weigh = self.inverse(series.pole), mass or (lambda vectors: vectors)
        return (lambda w: weigh(inverse(w, transpose=True))) if forward else (lambda f: inverse(weigh(f)))

    def terms(self, series: Series, vectors: np.ndarray, forward: bool) -> Iterator[np.ndarray]:
        """T_1 v, T_2 v and so on without end."""
        operator, before, scale = self.operator(series, forward), None, 1 / series.focus
        while True:
            term = operator(vectors)
            term -= series.centre * vectors
            term *= scale
            if before is not None and series.sign:
                (np.add if series.sign > 0 else np.subtract)(term, before, out=term)
            before, vectors, scale = vectors, term, 2 / series.focus
            yield term

    def inverse(self, pole: float) -> Inverse:
        """(M − pole·A)⁻¹."""
        matrix, mass = self.generator.matrix, self.generator.mass
        inverse = self._inverses.pop(pole, None)
        if inverse is None:
            rows = (mass.rows if mass else matrix.diagonal_matrix(np.ones(matrix.width))) - pole * matrix.rows
            inverse = Inverse(Matrix(matrix.comm, rows), self.generator.dimension, self._options)
        self._inverses[pole] = inverse
        if len(self._inverses) > (FACTORISATIONS if self.generator.size < 50_000 * matrix.comm.size else 3):
            del self._inverses[next(iter(self._inverses))]
        return inverse
