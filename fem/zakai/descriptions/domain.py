"""Domains: boxes, polygons and meshes."""

from __future__ import annotations

import os
from collections.abc import Collection
from typing import Any

import numpy as np

from zakai.descriptions.cells import Cells
from zakai.descriptions.field import AXES, numbers
from zakai.errors import InputError


class Domain:
    """`bounds` has a row (low, high) an axis; `tags` name parts of the boundary."""

    bounds: np.ndarray
    tags: Collection[str] = ()

    @property
    def dimension(self) -> int:
        return len(self.bounds)


class Box(Domain):
    """A product of one to three intervals: `Box([[-3, 3], [0, 1]])`."""

    def __init__(self, bounds: Any) -> None:
        self.bounds = np.atleast_2d(numbers(bounds, "box"))
        if self.bounds.shape not in ((1, 2), (2, 2), (3, 2)) or (np.diff(self.bounds) <= 0).any():
            raise InputError(f"box: expected one to three pairs [low, high] with low < high, got {bounds}")
        self.tags = tuple(f"{axis}_{end}" for axis in AXES[: self.dimension] for end in ("min", "max"))


class Polygon(Domain):
    """The inside of a ring of vertices, less its `holes`; or a Shapely polygon or multipolygon."""

    shape: Any

    def __init__(self, vertices: Any, holes: Any = ()) -> None:
        raise NotImplementedError


class Mesh(Domain):
    """A mesh file, or a DOLFINx mesh with optional facet `tags`. Collective."""

    cells: Cells

    def __init__(self, source: Any, tags: Any = None) -> None:
        raise NotImplementedError


def as_domain(source: Any) -> Domain:
    """A domain from itself, a mesh file, a DOLFINx mesh, a Shapely shape or the bounds of a box."""
    if isinstance(source, Domain):
        return source
    if isinstance(source, str | os.PathLike | Cells) or hasattr(source, "topology"):
        return Mesh(source)
    return Polygon(source) if hasattr(source, "geom_type") else Box(source)
