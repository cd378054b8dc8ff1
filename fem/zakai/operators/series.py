"""Series for e^(tQ) on a region that holds the spectrum: Σ c_k T_k, with T_1 = B and T_(k+1) = 2B T_k + sign·T_(k−1).

B is Q, or its resolvent, shifted and scaled. The coefficients are fixed before any vector is seen, so the backward
series is the forward one's exact transpose and needs no reduction. They are scaled to be exact at 0: mass is kept.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache
from math import ceil, log, sqrt

import numpy as np

from zakai.operators.generator import Spectrum

MOST = 80  # terms of a rational series
GROWTH = log(1e4)  # how far a term may exceed the sum, which rounding pays for


@dataclass(frozen=True)
class Series:
    """`terms` terms for each of `substeps` equal steps, in B = (X − centre)/focus.

    X is Q, or (I − pole·Q)⁻¹ for a `pole` above 0. `sign` is −1 for Chebyshev polynomials with real foci,
    +1 for imaginary foci, and 0 for powers of 2B, which on a chain is uniformisation.
    """

    substeps: int
    terms: int
    centre: float
    focus: float
    sign: int
    pole: float = 0.0

    @property
    def work(self) -> int:
        return self.substeps * self.terms


@lru_cache(256)
def coefficients(series: Series, time: float) -> np.ndarray:
    step = time / series.substeps
    if series.pole:
        found = _resolvent(step / series.pole, 2 * series.focus)[: series.terms]
        return found / (found @ _chebyshev(series.terms, 1 / series.focus - 1))
    found = _bessel(series, step)
    if not series.sign:
        return found / (found[0] + found[1:].sum() / 2)
    x, k = -series.centre / series.focus, np.arange(series.terms)
    root = x + sqrt(max(x * x + series.sign, 0))
    return found / (found @ (root**k + (-series.sign / root) ** k) / 2)


def _bessel(series: Series, step: float) -> np.ndarray:
    from scipy import special

    k, reach = np.arange(series.terms), step * series.focus
    if series.sign < 0:
        found = special.ive(k, reach) * np.exp(step * (series.centre + series.focus))
    elif series.sign > 0:
        found = special.jv(k, reach) * np.exp(step * series.centre)
    else:
        found = np.exp(special.xlogy(k, reach / 2) - special.gammaln(k + 1) - reach / 2)
    found[1:] *= 2
    return found


def _chebyshev(terms: int, x: float | np.ndarray) -> np.ndarray:
    return np.cos(np.multiply.outer(np.arange(terms), np.arccos(x)))


def _resolvent(steps: float, top: float = 1.0) -> np.ndarray:
    """The Chebyshev coefficients of e^(steps·(1 − 1/u)) on 0 ≤ u ≤ top."""
    u = np.maximum(top * (1 + np.cos(np.arange(256) * np.pi / 128)) / 2, 1e-100)
    found = np.fft.rfft(np.exp(steps * (1 - 1 / u))).real / 128
    found[0] /= 2
    return found


def polynomial(spectrum: Spectrum, time: float, depth: float, pieces: int) -> Series:
    """The shortest Chebyshev series, in `pieces` steps or more, whose every step errs by under e^(−depth)."""
    grains = (spectrum.decay, 16), (spectrum.swirl, 8), (spectrum.peclet, 2)
    bounds = (bound and 2 ** (ceil(grain * log(min(bound, 1e200), 2)) / grain) for bound, grain in grains)
    return _polynomial(Spectrum(*bounds), time, depth, pieces)  # like generators share a series


@lru_cache(4096)
def _polynomial(spectrum: Spectrum, time: float, depth: float, pieces: int) -> Series:
    half = spectrum.decay / 2
    substeps = max(pieces, ceil(time * min(spectrum.peclet / 16, spectrum.swirl / 24)), ceil(time * half / 1e7))
    while True:
        step, found = time / substeps, []
        rim = spectrum.rim(step) / step + half
        height, aim = rim.imag.max(), depth + log(substeps / pieces)
        for squared in {half**2 - share * height**2 for share in (0, 0.5, 1, 2)}:
            if abs(squared) < 0.04 * max(half, height) ** 2:
                continue
            focus, sign = sqrt(abs(squared)), -1 if squared > 0 else 1
            limit = int(2 * sqrt(step * half * (aim + 10)) + 4 * step * height + aim + 10)
            w = rim / np.sqrt(complex(squared))
            radius = abs(np.log(abs(w + np.sqrt(w - 1) * np.sqrt(w + 1)))).max()
            with np.errstate(divide="ignore"):
                sizes = np.log(abs(_bessel(Series(1, limit, -half, focus, sign), step))) + radius * np.arange(limit)
            tails = np.logaddexp.accumulate(sizes[::-1])[::-1]
            terms = max(int((tails > -aim).sum()), 3)
            if terms < limit and sizes.max() < GROWTH and radius * terms < 600:
                found.append(Series(substeps, terms, -half, focus, sign))
        if found:
            return min(found, key=lambda series: (series.terms, series.focus))
        substeps *= 2


def uniformised(spectrum: Spectrum, time: float, depth: float) -> Series:
    """A chain's Poisson series. No term is negative, so small probabilities keep their digits."""
    rate = spectrum.decay / 2 or 1 / time  # any rate serves a chain that never jumps
    substeps = ceil(rate * time / 500)
    jumps, aim = rate * time / substeps, depth + log(substeps)
    limit = int(jumps + 2 * sqrt(jumps * aim) + aim + 10)
    chances = _bessel(Series(1, limit, -rate, 2 * rate, 0), time / substeps)
    terms = int((np.cumsum(chances[::-1]) > np.exp(-min(aim, 700))).sum())
    return Series(substeps, max(terms, 3), -rate, 2 * rate, 0)


def rational(
    spectrum: Spectrum,
    time: float,
    depth: float,
    pieces: int,
    base: float,
    ladder: int,
    span: float = 1,
    rise: float = 0,
) -> Series:
    """A series in the resolvent, whose length no stiffness affects.

    Its pole is a power of `ladder` near the best one for depth `base`, so that a few factorisations serve all gaps.
    With one substep its terms also serve every time that is up to `span` times shorter. A far tail, which
    grows by `rise` e-folds in that time, acts as a positive eigenvalue, and the series must hold there too.
    """
    swirl, peclet = (2.0 ** ceil(log(bound + 0.1 / time, 2)) for bound in (spectrum.swirl, min(spectrum.peclet, 1e100)))
    return _rational(Spectrum(np.inf, swirl, peclet), time, depth, pieces, base, ladder, span, rise)


@lru_cache(4096)
def _rational(
    spectrum: Spectrum, time: float, depth: float, pieces: int, base: float, ladder: int, span: float, rise: float
) -> Series:
    substeps = max(pieces, ceil(time * min(spectrum.peclet / 6, spectrum.swirl / 3)))
    while True:
        step, aim, found = time / substeps, max(np.exp(-depth) * pieces / substeps, 2e-13), []
        rim = np.append(replace(spectrum, decay=1e3 / step).rim(step), -np.geomspace(0.1, 1e6, 100))
        usual = float(ladder) ** round(log(step / (0.9 * base + 4 + 3 * rise / substeps) / span**0.6, ladder))
        for pole, penalty in (usual, 1.0), (usual / ladder, 1.3), (usual / ladder**2, 1.5):
            top, errors = 1 / (1 - rise * pole / time), np.zeros(MOST)
            chebyshev, at_rest = _chebyshev(MOST, 2 / top / (1 - rim * pole / step) - 1), _chebyshev(MOST, 2 / top - 1)
            for share in np.geomspace(1, 0.84 / span, 2 + int(log(span, 2))):  # gaps within 19% share a series
                weights = _resolvent(share * step / pole, top)[:MOST]
                sums = np.cumsum(weights[:, None] * chebyshev, 0) / np.cumsum(weights * at_rest)[:, None]
                errors = np.maximum(errors, abs(sums - np.exp(share * rim)).max(1) / np.exp(rise / substeps))
            for terms in np.maximum(np.flatnonzero(errors < aim)[:1] + 1, 3).tolist():
                found.append((terms * penalty, Series(substeps, terms, top / 2, top / 2, -1, pole)))
            if found and found[0][0] < 16:
                break
        if found:
            return min(found, key=lambda option: option[0])[1]
        substeps *= 2
