"""The search for the maximum: climb on a cheap resolution, then confirm and polish at the requested tolerance."""

from __future__ import annotations

import logging
from functools import lru_cache

import numpy as np

from zakai.errors import Refusal
from zakai.methods.fit.chart import Chart, one_signed
from zakai.methods.fit.curvature import FLAT, Curvature
from zakai.methods.fit.likelihood import Evaluation, Likelihood

ROUNDS = 30
RADIUS = 1.5  # how far a chart's coordinates may move before the resolution adapts again
CHEAP = 0.03  # the tolerance of the climb
NEAR = 0.05  # standard errors from the maximum at which a climb ends
log = logging.getLogger("zakai")


class Search:
    """A search in progress, at `point`. All is collective.

    On the coarse resolution, the gradient is `offset` so that it equals the fine one's where they were last compared.
    """

    def __init__(self, likelihood: Likelihood, bounds: np.ndarray) -> None:
        self.likelihood, self.point, self.tolerance = likelihood, likelihood.start, likelihood.solver.tolerance
        self.precision = float(np.clip(self.tolerance, 1e-5, NEAR))
        self.offset, self.distance = np.zeros(len(self.point)), np.inf
        self.fine = likelihood.adapt(self.point, max(self.tolerance, CHEAP), gradient=False)
        signed = one_signed(likelihood)
        self.bounds = np.array([np.where(signed, bounds[0].clip(0), bounds[0]), bounds[1]])
        self._logged = (signed & (self.point > 0)) | (bounds[0] > 0)

    def run(self) -> Curvature:
        """Move to the maximum, where `fine` is the evaluation, and return the curvature there."""
        earlier = 0.0
        for _ in range(ROUNDS):
            gain, limited = self._climb(self._coarse(detailed=True))
            if limited and gain > min(earlier, NEAR**2):  # a gain that is small and falling is a plateau
                earlier = gain
                self.offset[:] = 0
                self._adapt(max(self.tolerance, CHEAP), gradient=False)
            elif curvature := self._confirm():
                return curvature
        raise self.refusal(f"no maximum was found in {ROUNDS} rounds")

    def refusal(self, cause: str) -> Refusal:
        return Refusal(f"the fit stopped at {self._place()}: {cause}; set bounds, start elsewhere, or fix a parameter")

    def _place(self) -> str:
        return ", ".join(f"{name} = {value:.6g}" for name, value in self.likelihood.named(self.point).items())

    def _adapt(self, tolerance: float, gradient: bool) -> None:
        try:
            self.fine = self.likelihood.adapt(self.point, tolerance, gradient, afresh=not gradient)
        except Refusal as error:
            raise self.refusal(str(error).rstrip(".")) from None

    def _coarse(self, detailed: bool = False) -> Evaluation:
        found = self.likelihood.evaluate(self.point, fine=False, detailed=detailed)
        if found.value == -np.inf:
            raise self.refusal("the gradient cannot be found there")
        return found

    def _chart(self, found: Evaluation) -> Chart:
        """Coordinates at the point, in which a unit is at least the size of a parameter, or ten standard errors."""
        sizes, spread = self.likelihood.sizes(self.point, 1.0), np.linalg.norm(found.scores, axis=0)
        scale = np.clip(10 / (spread + 1e-300), sizes, 100 * sizes)
        return Chart(self.point, scale, self._logged, self.bounds)

    def _metric(self, found: Evaluation, chart: Chart) -> np.ndarray:
        """The information in the chart, going by the scatter of the scores."""
        scores = found.scores * chart.slope(self.point)
        if len(scores) > 3:  # far from the maximum, most of each score is their common mean
            scores = scores - 0.7 * scores.mean(0)
        metric = scores.T @ scores
        return metric + np.diag(np.diag(metric) * min(0.1 * len(metric) / len(scores), 1) + 1e-14)

    def _climb(self, start: Evaluation) -> tuple[float, bool]:
        """Quasi-Newton steps in whitened coordinates, within the radius. The gain, and whether the radius ended it."""
        from scipy.optimize import minimize

        chart = self._chart(start)
        metric, slope = self._metric(start, chart), (start.gradient + self.offset) * chart.slope(self.point)
        low, high = chart.limits.clip(-RADIUS, RADIUS)
        basis = np.linalg.inv(np.linalg.cholesky(metric)).T
        rows = np.linalg.norm(basis, axis=1)
        best = [0.0, np.zeros(len(slope))]

        @lru_cache(4)
        def loss(z: tuple[float, ...]) -> tuple[float, np.ndarray]:
            point = chart.point(u := (basis @ z).clip(low, high))
            found = self.likelihood.evaluate(point, fine=False) if any(z) else start
            log.info("log-likelihood %.10g at %s", found.value, point)
            gain = max(found.value - start.value + self.offset @ (point - chart.origin), -1e12)
            if gain > best[0]:
                best[:] = gain, u
            return -gain, -basis.T @ ((found.gradient + self.offset) * chart.slope(point))

        sides, ends = np.vstack([basis, -basis]) / np.tile(rows, 2)[:, None], np.append(-low / rows, high / rows)
        box = {"type": "ineq", "fun": lambda z: sides @ z + ends, "jac": lambda z: sides}
        options = {"ftol": NEAR**2, "maxiter": 40 + 10 * len(slope)}
        minimize(lambda z: loss(tuple(z)), 0 * slope, method="SLSQP", jac=True, constraints=box, options=options)
        gain, u = best
        # A positive parameter far too small has hardly any slope in its logarithm, though the data want it larger.
        small = chart.positive & (np.diag(metric) < FLAT) & (slope > np.sqrt(np.diag(metric))) & (u < 0.5) & (high > 1)
        if small.any() and (leap := -loss(tuple(np.linalg.solve(basis, np.where(small, high, u))))[0]) > gain:
            gain, u = leap, best[1]
        self.point = chart.point(u) if gain > 0 else self.point
        return gain, bool((abs(u) > RADIUS - 1e-6).any())

    def _confirm(self) -> Curvature | None:
        """Meet the tolerance, measure the curvature and take Newton's steps. None if the maximum proves far away."""
        self._adapt(self.tolerance, gradient=True)
        confirmed, fine, coarse = self.point, self.fine, self._coarse()
        self.offset, chart = fine.gradient - coarse.gradient, self._chart(fine)
        metric = self._metric(fine, chart)
        if self._apart(chart, metric, fine.gradient) > 4 * NEAR:
            gain, limited = self._climb(Evaluation(coarse.value, fine.scores - self.offset / len(fine.scores)))
            if gain > (NEAR**2 if limited else 2):
                return None
            if gain > 0:
                coarse, chart = self._coarse(), self._chart(fine)

        def slope(u: np.ndarray, finely: bool = False) -> np.ndarray | None:
            point = chart.point(u)
            found = self.likelihood.evaluate(point, finely)
            return (found.gradient + self.offset * (not finely)) * chart.slope(point) if found.value > -np.inf else None

        u, gradient = 0 * self.point, (coarse.gradient + self.offset) * chart.slope(self.point)
        try:
            curvature = Curvature(slope, gradient, chart, np.diag(metric), self.tolerance)
            if curvature.doubtful or self.point is not confirmed:
                u = self._step(chart, u, curvature.newton(gradient), -np.inf)
            curvature.settle(u)
        except Refusal as error:
            raise self.refusal(str(error)) from None
        for _ in range(20):
            gradient = self.fine.gradient * chart.slope(self.point)
            step = (u + curvature.newton(gradient)).clip(*chart.limits) - u
            before, self.distance = self.distance, curvature.length(step)
            log.info("%.2g standard errors from the maximum", self.distance)
            if self.distance <= self.precision or before * 0.9 < self.distance < NEAR:
                break
            u = self._step(chart, u, step, self.fine.value - 0.1)
        settled = self.distance <= NEAR and curvature.length(u) < 0.3 and not curvature.released(gradient)
        self.distance = self.distance if settled else np.inf
        return curvature if settled else None

    def _apart(self, chart: Chart, metric: np.ndarray, gradient: np.ndarray) -> float:
        """About how many standard errors away the maximum lies."""
        slope, (low, high) = gradient * chart.slope(self.point), chart.limits
        slope = np.where(np.where(slope > 0, high, -low) > 0, slope, 0)
        return float(np.sqrt(slope @ np.linalg.solve(metric + FLAT * np.eye(len(slope)), slope)))

    def _step(self, chart: Chart, u: np.ndarray, step: np.ndarray, least: float) -> np.ndarray:
        """Take a step on the fine resolution, or as much of it as keeps the value above `least`."""
        for share in 1, 0.3, 0.1, 0.01, 0:
            moved = (u + share * step / max(abs(step).max(), 1)).clip(*chart.limits)
            found = self.likelihood.evaluate(chart.point(moved), detailed=True)
            if found.value > least:
                break
        self.point, self.fine = chart.point(moved), found
        return moved
