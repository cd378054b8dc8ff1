"""How far into a law's tail each step must be right, going by the surprise −log c_k of each event."""

from itertools import accumulate

import numpy as np

from zakai.sweeps.timeline import Timeline


def foresight(timeline: Timeline, surprises: np.ndarray) -> np.ndarray:
    """By how many e-folds the data to come will magnify each law's tail."""
    weighs = timeline.row >= 0
    weighs[timeline.last] = True
    usual = float(np.median(surprises[weighs]))
    found, pull, far = [], 0.0, 0.0
    for surprise, acts in zip(surprises[::-1].tolist(), (weighs | (timeline.span > 0))[::-1].tolist()):
        if acts:  # large surprises in a row compound: under heavy tails the first hardly moves the law
            pull = max(surprise - usual, 0) + (1 if surprise > usual + 6 else 0.5) * pull
            far = max(surprise - 10, 0.8 * far)
        found.append(usual + max(pull, far))
    return np.array(found[::-1])


def drag(timeline: Timeline, surprises: np.ndarray) -> np.ndarray:
    """The same for a row of mild surprises, which draws a slow law far into its old tail: their excess, summed."""
    if timeline.problem.continuous:  # each step is too slight to tell
        return np.full(len(timeline), 3.0)
    weighs = timeline.row >= 0
    ordinary = float(np.quantile(surprises[weighs], 0.25)) + 0.7 if weighs.any() else 0.0
    excesses = np.where(weighs, surprises - ordinary, 0)[::-1].tolist()
    return np.array(list(accumulate(excesses, lambda later, own: max(0.97 * later + own, 0), initial=0))[:0:-1])


def parts(timeline: Timeline) -> np.ndarray:
    """The most that each step makes of a tail: twice its share of the time from one sample to the next."""
    if timeline.problem.continuous or timeline.problem.count == 1:
        return np.ones(len(timeline))
    interval = np.cumulative_sum(timeline.row[:-1] >= 0, include_initial=True)
    return np.minimum(2 * timeline.gap / np.bincount(interval, timeline.gap)[interval].clip(1e-300), 1)
