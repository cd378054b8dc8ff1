"""Drifts that carry the state to infinity in a finite time, for which no box is wide enough."""

from contextlib import suppress

import numpy as np

from zakai.descriptions.field import AXES
from zakai.descriptions.model import Diffusion
from zakai.errors import InputError, Refusal
from zakai.operators.layout import BoxLayout
from zakai.sweeps.sweep import Sweep

REACH = 8.0 ** np.arange(4)  # where the drift is probed, in half-widths from the middle of the box
BRIEF = 0.1  # the share of a gap in which the state must run off, for widening to be of no use


def require_finite_paths(sweep: Sweep, layout: BoxLayout, sides: np.ndarray) -> None:
    """Refuse if, past one of the `sides` (d, 2) that the law reaches, the drift points out and grows past linearly."""
    model, ends = sweep.problem.model, np.array([edges[[0, -1]] for edges in layout.edges])
    assert isinstance(model, Diffusion)
    gap = np.diff([sweep.problem.start, *sweep.problem.reported, sweep.problem.finish]).max()
    for axis, side in np.argwhere(sides):
        half, x = ends[axis, side] - ends[axis].mean(), ends.mean(1)[:, None].repeat(len(REACH), 1)
        x[axis] += half * REACH
        with suppress(InputError):  # a formula need not make sense so far out
            rates = model.drift_at(x, sweep.flow.values(0))[axis] / (half * REACH)
            if rates[0] * gap * BRIEF > 1 and (rates[1:] > 2 * rates[:-1]).all():
                raise Refusal(
                    f"the drift carries the state to infinity in a finite time, past {AXES[axis]} = {x[axis, 0]:.3g}; "
                    "check its sign, or make that side reflecting or absorbing"
                )
