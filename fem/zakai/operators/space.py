"""What every discrete state space offers, be it a grid, a mesh or a chain's states."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from mpi4py import MPI

if TYPE_CHECKING:
    from zakai.operators.matrix import Matrix


@dataclass(frozen=True, eq=False)
class Sketch:
    """Fields on straight cells through the nodes, to draw or write.

    `points` has shape (n, d), `cells` is in VTK's order for meshio's cell `kind`, and `values` is (fields, n).
    On a grid `axes` holds the nodes along each axis, and the points run through their product in C order.
    """

    points: np.ndarray
    kind: str
    cells: np.ndarray
    values: np.ndarray
    axes: tuple[np.ndarray, ...] | None = None


class Space(ABC):
    """Nodes shared among the ranks of `comm`: this rank's `nodes` have shape (d, n), of `size` in all.

    A function is its n values f at the nodes; a measure is n weights w = Mp for its density p; they pair as w·f.
    A small space lives whole on every rank, with `comm` = COMM_SELF. Every method is collective over `comm`.
    """

    comm: MPI.Comm
    size: int
    nodes: np.ndarray
    volumes: np.ndarray  # the weights of Lebesgue measure
    mass: Matrix | None = None  # M, where it is not the diagonal of volumes

    def density(self, weights: np.ndarray) -> np.ndarray:
        """The density p = M⁻¹w at the nodes, for one measure or for each row."""
        return weights / self.volumes

    @abstractmethod
    def sketch(self, values: np.ndarray) -> Sketch | None:
        """Functions of shape (fields, n), gathered on rank 0 of `comm`; None elsewhere."""

    @abstractmethod
    def function(self, values: np.ndarray) -> Any:
        """A function as a `dolfinx.fem.Function`."""
