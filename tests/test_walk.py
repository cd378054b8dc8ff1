"""Particles among walls, against images, uniform laws and survival series."""

from itertools import product

import basix
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import j1, jn_zeros

from zakai import Box, InputError
from zakai.descriptions.meshes.cells import Cells
from zakai.operators.particles.simplices import kuhn
from zakai.operators.particles.walk import Walker

KINDS = {"interval": 1, "triangle": 2, "quadrilateral": 2, "tetrahedron": 3, "hexahedron": 3}


def cube(kind, count=3, degree=1, warp=lambda x: x, keep=lambda centres: slice(None)):
    """The unit cube, with cells turned at random and its side x = 0 tagged."""
    d, rng, shape = KINDS[kind], np.random.default_rng(0), basix.CellType[kind]
    if kind in ("quadrilateral", "hexahedron"):
        unit = basix.geometry(shape)
        boxes = product(range(count), repeat=d)
        corners = np.array([box + abs(unit[:, rng.permutation(d)] - rng.integers(2, size=d)) for box in boxes])
    else:
        corners = np.array([rng.permutation(simplex) for simplex in kuhn([np.arange(count + 1.0)] * d)])
    corners = corners[keep(corners.mean(1) / count)]
    linear, high = (
        basix.create_element(basix.ElementFamily.P, shape, k, basix.LagrangeVariant.equispaced) for k in (1, degree)
    )
    places = (linear.tabulate(0, high.points)[0, ..., 0] @ corners / count).round(12) + 0.0
    points, nodes = np.unique(places.reshape(-1, d), axis=0, return_inverse=True)
    nodes = nodes.reshape(len(corners), -1)
    facets = nodes[:, basix.topology(shape)[d - 1]].reshape(-1, len(basix.topology(shape)[d - 1][0]))
    return Cells(kind, warp(points), nodes, degree, {"left": facets[(points[facets, 0] == 0).all(1)]})


def survival(walker, start, covariance, steps, count=20_000):
    rng, points = np.random.default_rng(1), np.tile(np.array(start)[:, None], count)
    cell, weight = walker.locate(points), np.ones(count)
    for _ in range(steps):
        noise = np.linalg.cholesky(covariance / steps) @ rng.normal(size=points.shape)
        points, cell, _, chance = walker.move(points, cell, noise, covariance / steps)
        weight *= chance
    return weight.mean()


@pytest.mark.parametrize("kind", KINDS)
def test_long_moves_in_a_cube_fold_like_images(kind):
    d, rng = KINDS[kind], np.random.default_rng(2)
    points, moves = rng.random((d, 4000)), 2 * rng.normal(size=(d, 4000))
    points[:, :2000], moves[:, :2000] = (
        (3 * points[:, :2000]).round() / 3,
        (3 * moves[:, :2000]).round() / 3,
    )  # by edges
    box = Box([[0, 1]] * d)
    for walker in Walker(box, dict.fromkeys(box.tags, "reflecting")), Walker(cube(kind)):
        moved = walker.move(points, walker.locate(points), moves)
        assert_allclose(moved.points, 1 - abs((points + moves) % 2 - 1), atol=1e-11)
        assert (walker.locate(points + 1.001) == -1).all()
    assert walker.barycentric(moved.points, moved.cell).min() > -1e-11
    assert_allclose(walker.room, np.tile([0, 0, 0, 1], (len(walker.room), 1)), atol=1e-12)


@pytest.mark.parametrize("kind", KINDS)
def test_tagged_walls_absorb(kind):
    d = KINDS[kind]
    walker, points = Walker(cube(kind), {"left": "absorbing"}), np.full((d, 3), 0.4)
    moves = np.zeros((d, 3))
    moves[0] = -0.8, 2.0, -0.3
    moved = walker.move(points, walker.locate(points), moves, 0.05 * np.eye(d))
    assert_allclose(moved.hit, [0.5, 0.8, np.inf])
    assert_allclose(moved.points[0], [0, 0, 0.1], atol=1e-14)
    assert_allclose(moved.survival, [0, 0, 1 - np.exp(-2 * 0.4 * 0.1 / 0.05)])
    others = Walker(cube(kind), {"default": "absorbing", "left": "reflecting"})
    assert_allclose(others.move(points, others.locate(points), moves).hit, [np.inf, 0.3, np.inf])


def test_no_move_passes_a_thin_wall_and_none_is_absorbed_behind_one():
    def squeeze(x):
        return np.c_[np.interp(x[:, 0], [0, 1 / 3, 2 / 3, 1], [0, 0.01, 0.01 + 1e-9, 1]), x[:, 1]]

    walker = Walker(cube("triangle", 3, 1, squeeze, lambda c: abs(c[:, 0] - 0.5) > 1 / 6), {"left": "absorbing"})
    rng, points = np.random.default_rng(3), np.full((2, 20_000), 0.02)
    moved = walker.move(points, walker.locate(points), rng.normal(size=points.shape), np.eye(2))
    assert moved.points[0].min() >= 0.01 + 0.9e-9 and (moved.survival == 1).all()
    assert walker.locate(np.array([[0.01 + 5e-10], [0.5]])) == -1


def test_conormal_reflection_keeps_the_uniform_law():
    walker, rng = Walker(cube("triangle", 4, keep=lambda c: c.min(1) < 0.5)), np.random.default_rng(4)
    sigma, points = np.array([[0.2, 0.0], [0.25, 0.1]]), rng.random((2, 50_000))
    points = points[:, points.min(0) < 0.5]
    scores = []
    for covariance in sigma @ sigma.T, None:
        x, cell = points, walker.locate(points)
        for _ in range(10):
            x, cell, *_ = walker.move(x, cell, sigma @ rng.normal(size=x.shape), covariance)
        scores.append(np.var(np.bincount(cell)) / np.mean(np.bincount(cell)))
    assert scores[0] < 2 and scores[1] > 20


def test_sides_of_a_box():
    box = Box([[0, 2], [-1, 1], [0, 1]])
    walker = Walker(box, {"x_min": "periodic", "x_max": "periodic", "y_min": "reflecting", "z_max": "absorbing"})
    points, covariance = np.array([[1.5, 0.0, 0.5]] * 2).T, np.array([[1, 0.5, 0], [0.5, 2, 0], [0, 0, 1]])
    moved = walker.move(points, [0, 0], np.array([[5, 7, -3], [0, -1.4, 0]]).T, covariance)
    assert_allclose(moved.points.T, [[0.5, 7, -2.5], [1.7, -0.6, 0.5]])
    assert_allclose(moved.survival, 1 - np.exp([-2 * 0.5 * 3.5, -2 * 0.5 * 0.5]))
    with pytest.raises(InputError, match="finite"):
        walker.move(points, [0, 0], points * np.nan)


@pytest.mark.parametrize("kind", list(KINDS)[1:])
def test_curved_cells_are_followed(kind):
    def bend(x):
        return np.c_[(1 + x[:, 0]) * np.cos(x[:, 1]), (1 + x[:, 0]) * np.sin(x[:, 1]), x[:, 2:]]

    walker, rng = Walker(cube(kind, 2, 3, bend), {"left": "absorbing"}), np.random.default_rng(5)
    start = rng.random((2000, KINDS[kind]))
    start[:100, 0] = 0.9999
    points = bend(start).T
    moved = walker.move(points, walker.locate(points), 0.5 * rng.normal(size=points.shape))
    radius, hit = np.hypot(*moved.points[:2]), moved.hit < np.inf
    assert (moved.cell >= 0).all() and hit.sum() > 100 and abs(radius[hit] - 1).max() < 2e-3 and radius.max() < 2.001
    reference = walker.reference(moved.points, moved.cell)
    assert_allclose(walker.simplices.place(walker.parent(moved.cell), reference.T)[0].T, moved.points, atol=1e-10)


def test_survival_in_a_disc_is_the_bessel_series():
    def round_off(x):
        return (2 * x - 1) * np.sqrt(1 - (2 * x[:, ::-1] - 1) ** 2 / 2)

    walker, zeros = Walker(cube("triangle", 24, 1, round_off), {"default": "absorbing"}), jn_zeros(0, 9)
    exact = np.sum(2 / (zeros * j1(zeros)) * np.exp(-(zeros**2) * 0.2))
    assert abs(survival(walker, [0.0, 0.0], 0.4 * np.eye(2), 20) - exact) < 0.012
