"""Refinement keeps the domain, its boundary and its tags. A hanging node would lengthen the boundary."""

import numpy as np
import pytest

from shapes import KINDS, angles, block, measures
from zakai import Mesh
from zakai.descriptions.meshes.topology import DIMENSION, vertices
from zakai.operators.meshing.refine import refine


def volumes(cells):
    x = cells.points[cells.nodes]
    return abs(np.linalg.det(x[:, 1:] - x[:, :1]))


@pytest.mark.parametrize(
    "kind, degree", [(k, d) for k in KINDS for d in (1, 2)] + [("triangle", 3), ("tetrahedron", 3)]
)
def test_measures_are_kept(kind, degree):
    cells, rng = block(kind, degree), np.random.default_rng(1)
    before = measures(cells)
    for share in 0.1, 1:
        marked = rng.random(len(cells.nodes)) < share
        marked[0] = True
        cells, parent = refine(cells, marked)
        assert (np.bincount(parent)[marked] == 2 ** DIMENSION[kind]).all()
    assert measures(cells) == pytest.approx(before, rel=1e-9)
    assert len(Mesh(cells).cells.points) == len(cells.points) == len(np.unique(cells.points.round(9), axis=0))


@pytest.mark.parametrize("kind", ["interval", "triangle", "tetrahedron"])
def test_forty_rounds_toward_a_corner(kind):
    cells = block(kind)
    before = measures(cells)
    for _ in range(40):
        old = volumes(cells)
        cells, parent = refine(cells, (cells.points[vertices(cells)] == [0, 1, 1][: DIMENSION[kind]]).all(2).any(1))
        assert np.bincount(parent, volumes(cells)) == pytest.approx(old, rel=1e-9, abs=0)
    sizes = np.ptp(cells.points[cells.nodes], axis=1).max(1)
    assert sizes.min() == 2.0**-41 and len(sizes) < 40 * 6 ** DIMENSION[kind]
    assert (volumes(cells) / sizes ** DIMENSION[kind]).min() > 0.05
    assert measures(cells) == pytest.approx(before)


def test_angles_stay_above_half_of_the_first():
    cells, rng = block("triangle"), np.random.default_rng(2)
    cells.points[:, 0] += 0.4 * cells.points[:, 1] ** 2
    first = angles(cells).min()
    for _ in range(9):
        cells, _ = refine(cells, rng.random(len(cells.nodes)) < 0.1)
    assert len(cells.nodes) > 100 and angles(cells).min() >= first / 2
