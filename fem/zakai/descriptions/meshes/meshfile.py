"""Mesh files: Gmsh's through Gmsh, the others through meshio."""

import base64
import contextlib
import io
import itertools
import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from dolfinx.io.utils import cell_perm_gmsh, cell_perm_vtk
from dolfinx.mesh import CellType

from zakai.descriptions.meshes import gmsh_process
from zakai.descriptions.meshes.cells import Cells
from zakai.descriptions.meshes.geo_script import plain_geometry
from zakai.descriptions.meshes.tidy import tidy
from zakai.descriptions.meshes.topology import DIMENSION, entities, lagrange
from zakai.errors import InputError

MAX_BYTES = 2**31
_KINDS = {"vertex": "point", "line": "interval", "curve": "interval", "quad": "quadrilateral", "tetra": "tetrahedron"}
_SERENDIPITY = {("quadrilateral", 8): 9, ("hexahedron", 20): 27}
Tags = dict[str, list[np.ndarray]]


def read_cells(path: Path, tag_path: Path | None = None) -> Cells:
    """The mesh in a file. A second file may hold the tagged facets."""
    for file in filter(None, (path, tag_path)):
        if not file.is_file() or file.stat().st_size > MAX_BYTES:
            raise InputError(f"expected a file of at most {MAX_BYTES // 2**30} GiB at {file}; check the path")
    with path.open("rb") as stream:
        from_gmsh = stream.read(11).startswith((b"$MeshFormat", b"$Comments", b"$NOD"))
    try:
        if from_gmsh:
            return from_gmsh_job(gmsh_process.read_mesh, path.read_bytes(), tag_path=tag_path)
        if path.suffix.lower() == ".geo":
            script = plain_geometry(path.read_text(encoding="utf-8-sig", errors="replace"))
            return from_gmsh_job(gmsh_process.mesh_script, script, tag_path=tag_path)
    except gmsh_process.GmshFailure as error:
        raise InputError(f"{error}; check the file in Gmsh") from None
    mesh = _meshio(path)
    top = max((block.dim for block in mesh.cells if len(block)), default=0)
    blocks = [(block.type, block.data) for block in mesh.cells if block.dim == top > 0]
    return _assemble(mesh.points, blocks, cell_perm_vtk, _meshio_tags(mesh, top - 1), tag_path)


def write_mesh(cells: Cells, path: str | os.PathLike) -> None:
    """Write cells and their tags as a binary Gmsh file, whole or not at all. Not collective."""
    families = {"interval": "line", "quadrilateral": "quadrangle"}

    def block(name: str | None, kind: str, degree: int, nodes: np.ndarray) -> tuple:
        order = np.argsort(cell_perm_gmsh(CellType[kind], nodes.shape[1]))
        return name, DIMENSION[kind], families.get(kind, kind), degree, nodes[:, order]

    side = ("point", "interval", "triangle", "quadrilateral")[entities(cells.kind, -2).shape[1] - 1]
    for name in cells.tags:
        if '"' in name or not name.isprintable() or len(name.encode()) > 127:
            raise InputError(f"{path}: Gmsh's format cannot hold the tag {name!r}; give it a short, plain name")
    blocks = [block(None, cells.kind, cells.degree, cells.nodes)]
    blocks += [block(name, side, 1, rows) for name, rows in cells.tags.items()]
    points = np.pad(cells.points, ((0, 0), (0, 3 - cells.points.shape[1])))
    try:
        with tempfile.TemporaryDirectory(dir=Path(path).absolute().parent) as folder:
            gmsh_process.run_gmsh(gmsh_process.save_mesh, f"{folder}/mesh.msh", points, blocks)
            os.replace(f"{folder}/mesh.msh", path)
    except (OSError, gmsh_process.GmshFailure) as error:
        raise InputError(f"cannot write {path} ({error}); choose another place") from None


def from_gmsh_job(job: Any, *arguments: Any, tag_path: Path | None = None) -> Cells:
    """The mesh that a job of `gmsh_process` leaves."""
    points, blocks, tags = gmsh_process.run_gmsh(job, *arguments)
    return _assemble(points, [(name, nodes) for name, _, nodes in blocks], cell_perm_gmsh, tags, tag_path)


def _kind(name: str) -> str:
    word = re.sub(r"vtk_lagrange_|[\d ]", "", name.lower())
    return _KINDS.get(word, word)


def _assemble(points: np.ndarray, listed: Iterable, order: Any, tags: Tags, tag_path: Path | None) -> Cells:
    """A mesh from blocks (name of the cell, nodes), whose nodes `order` takes to DOLFINx's order."""
    groups: dict[tuple[str, int], list[np.ndarray]] = {}
    for name, nodes in listed:
        if _kind(name) not in DIMENSION:
            raise InputError(f"it has cells of type '{name}'; mesh it with simplices, quadrilaterals or hexahedra")
        groups.setdefault((_kind(name), nodes.shape[1]), []).append(nodes)
    if not groups:
        raise InputError("it holds no cells; mesh the domain, and put its inside in a physical group if it has any")
    blocks = []
    for (kind, count), parts in groups.items():
        nodes, full = np.concatenate(parts).astype(np.int64), _SERENDIPITY.get((kind, count), count)
        try:
            degree = next(k for k in range(1, 11) if lagrange(kind, k).dim == full)
            nodes = nodes[:, np.array(order(CellType[kind], full))[:count]]
        except (StopIteration, RuntimeError):
            raise InputError(f"a {kind} of {count} nodes is not supported; save the mesh at order 2") from None
        if full > count:
            points, nodes = _complete(kind, points, nodes)
        blocks.append((kind, nodes, degree))
    if tag_path is not None:
        tags = _separate_tags(tag_path, points, DIMENSION[blocks[0][0]] - 1)
    width = entities(blocks[0][0], -2).shape[1]
    kept = {name: [rows for rows in parts if rows.shape[1] == width] for name, parts in tags.items()}
    return tidy(
        [Cells(kind, points, nodes, degree) for kind, nodes, degree in blocks],
        {name: np.concatenate(parts).astype(np.int64) for name, parts in kept.items() if parts},
    )


def _complete(kind: str, points: np.ndarray, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Add the nodes that quadratic serendipity cells lack, in their faces and centres."""
    reference, count = lagrange(kind, 2).points, nodes.shape[1]
    powers = np.array([p for p in itertools.product(range(3), repeat=DIMENSION[kind]) if p.count(2) < 2])
    monomials = (reference[:, None] ** powers).prod(2)
    added = monomials[count:] @ np.linalg.inv(monomials[:count]) @ (points[nodes] - points[nodes[:, :1]])
    added += points[nodes[:, :1]]
    numbers = len(points) + np.arange(added[..., 0].size).reshape(len(nodes), -1)
    return np.concatenate([points, added.reshape(-1, points.shape[1])]), np.hstack([nodes, numbers])


def _meshio(path: Path) -> Any:
    from unittest.mock import patch

    import meshio

    def decode(text: str) -> bytes:
        """meshio's VTU reader counts on base64 stopping at the first padding, which recent Pythons do not."""
        return base64.b64decode(text[: text.find("=")] + "==" if "=" in text else text)

    said = io.StringIO()
    try:
        with (
            contextlib.redirect_stdout(said),
            contextlib.redirect_stderr(said),
            patch.object(meshio.vtu._vtu, "base64", SimpleNamespace(b64decode=decode, b64encode=base64.b64encode)),
        ):
            return meshio.read(path)
    except (Exception, SystemExit) as error:  # Its readers fail in every way, and exit too.
        reason = " ".join((said.getvalue() if isinstance(error, SystemExit) else str(error)).split())
        raise InputError(f"cannot read {path.name} ({reason[:200]}); save it as .msh, .vtu or .xdmf") from None


def _meshio_tags(mesh: Any, dimension: int) -> Tags:
    """The facets in each named set, and those with each value of the first array of whole numbers."""
    tags: Tags = {}
    names = {int(v[0]): name for name, v in mesh.field_data.items() if np.shape(v) == (2,) and v[1] == dimension}
    for i, block in enumerate(mesh.cells):
        if block.dim != dimension or _kind(block.type) not in DIMENSION:
            continue
        rows = block.data[:, : len(entities(_kind(block.type), 0)) if dimension else 1]
        for name, members in mesh.cell_sets.items():
            if not name.startswith("gmsh:") and i < len(members) and members[i] is not None:
                tags.setdefault(name, []).append(rows[np.asarray(members[i], dtype=int)])
        arrays = [mesh.cell_data[name][i].ravel() for name in sorted(mesh.cell_data, key="gmsh:physical".__ne__)]
        for values in [a for a in arrays if len(a) == len(rows) and (a % 1 == 0).all()][:1]:
            for value in np.unique(values).astype(int).tolist():
                tags.setdefault(names.get(value, str(value)), []).append(rows[values == value])
    return tags


def _separate_tags(path: Path, points: np.ndarray, dimension: int) -> Tags:
    """The tags in a second file, whose points may be numbered in another way."""
    from scipy.spatial import cKDTree

    mesh = _meshio(path)
    tags = _meshio_tags(mesh, dimension)
    if not tags:
        raise InputError(f"{path.name} holds no tagged facets; give the file of the boundary's cells")
    ours, theirs = (np.pad(x, ((0, 0), (0, 3 - x.shape[1]))) for x in (points, mesh.points))
    if np.array_equal(ours, theirs):
        return tags
    distance, nearest = cKDTree(ours).query(theirs)
    if max(distance[rows].max(initial=0) for parts in tags.values() for rows in parts) > 1e-7 * np.ptp(ours, 0).max():
        raise InputError(f"the facets in {path.name} do not lie on this mesh; save both files from the same mesh")
    return {name: [nearest[rows] for rows in parts] for name, parts in tags.items()}
