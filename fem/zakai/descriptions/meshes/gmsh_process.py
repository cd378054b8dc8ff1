"""Gmsh in a process of its own, where it can neither hang nor crash its caller. The child runs this file."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

SECONDS = 300.0
_MPI_VARIABLES = ("PMI", "OMPI_", "HYDRA_", "HYDI_", "MPI_", "MPIR_", "I_MPI_", "SLURM_")


class GmshFailure(Exception):
    """Gmsh reported an error, crashed or ran out of time."""


def run_gmsh(job: Callable[..., None], *arguments: Any) -> tuple[np.ndarray, list, dict]:
    """Run one of the jobs below in an empty folder.

    Returns the points, the cells of the top dimension as (name, degree, nodes in Gmsh's order), and for each
    physical group of facets its vertices.
    """
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_MPI_VARIABLES)}
    with tempfile.TemporaryDirectory() as folder:
        try:
            child = subprocess.run(
                [sys.executable, "-P", __file__],
                input=pickle.dumps((job.__name__, arguments)),
                capture_output=True,
                cwd=folder,
                env=environment,
                timeout=SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise GmshFailure(f"Gmsh did not finish in {SECONDS:g} s") from None
        if child.returncode:
            message = child.stderr.decode(errors="replace").strip().rpartition("\n")[2].removeprefix("Exception: ")
            raise GmshFailure(f"Gmsh failed: {message[:200] or f'exit status {child.returncode}'}")
        return pickle.loads(Path(folder, "result").read_bytes())


def read_mesh(gmsh: Any, content: bytes) -> None:
    """Read a .msh file. Gmsh gets a copy, since it would run an options file that lay beside the original."""
    Path("input.msh").write_bytes(content)
    gmsh.merge("input.msh")


def mesh_script(gmsh: Any, script: str) -> None:
    """Mesh a .geo script, which must have passed `plain_geometry`."""
    Path("input.geo").write_text(script, encoding="utf-8")
    gmsh.merge("input.geo")
    gmsh.model.mesh.generate(gmsh.model.getDimension())


def save_mesh(gmsh: Any, path: str, points: np.ndarray, blocks: list[tuple[str | None, int, str, int, Any]]) -> None:
    """Write a .msh file of blocks (tag, dimension, family, degree, nodes), the cells first."""
    model, mesh = gmsh.model, gmsh.model.mesh
    for index, (name, dimension, family, degree, nodes) in enumerate(blocks):
        entity = model.addDiscreteEntity(dimension)
        if index == 0:
            mesh.addNodes(dimension, entity, np.arange(len(points)) + 1, points.ravel())
        mesh.addElementsByType(entity, mesh.getElementType(family, degree), [], nodes.ravel() + 1)
        model.addPhysicalGroup(dimension, [entity], name=name or "")
    gmsh.option.setNumber("Mesh.Binary", 1)
    gmsh.write(path)


def mesh_rings(gmsh: Any, parts: list[list[np.ndarray]], sources: list[tuple[np.ndarray, float]], cap: float) -> None:
    """Triangulate polygons, each a list of open rings, adding no points to the rings. For sizes see `size_field`."""
    geo, mesh, groups = gmsh.model.geo, gmsh.model.mesh, {"outer": [], "holes": []}  # type: ignore[var-annotated]
    surfaces = []
    for rings in parts:
        loops: list[int] = []
        for ring in rings:
            points = [geo.addPoint(x, y, 0) for x, y in ring.tolist()]
            lines = [geo.addLine(a, b) for a, b in zip(points, points[1:] + points[:1])]
            groups["holes" if loops else "outer"] += lines
            loops.append(geo.addCurveLoop(lines))
        surfaces.append(geo.addPlaneSurface(loops))
    geo.synchronize()
    for name, lines in groups.items():
        for line in lines:
            mesh.setTransfiniteCurve(line, 2)
        if lines:
            gmsh.model.addPhysicalGroup(1, lines, name=name)
    for option in "MeshSizeExtendFromBoundary", "MeshSizeFromPoints":
        gmsh.option.setNumber(f"Mesh.{option}", 0)
    gmsh.option.setNumber("Mesh.Smoothing", 3)
    gmsh.option.setNumber("Mesh.LcIntegrationPrecision", 1e-2)
    size = size_field(sources, cap)
    mesh.setSizeCallback(lambda dim, tag, x, y, z, lc: float(size(np.array([[x, y]]))[0]) if dim == 2 else cap)
    mesh.generate(2)


def size_field(sources: list[tuple[np.ndarray, float]], cap: float) -> Callable[[np.ndarray], np.ndarray]:
    """The least of `cap` and √(size² + (growth · distance)²) over sources (rows (x, y, size), growth), at rows x."""

    def field(rows: np.ndarray, growth: float) -> Callable[[np.ndarray], np.ndarray]:
        lifted = rows / [1, 1, growth]  # The size is then a distance in space.
        if len(rows) < 300:  # too few to pay for importing SciPy
            return lambda x: growth * np.sqrt(((x[:, None] - lifted) ** 2).sum(2).min(1))
        from scipy.spatial import cKDTree

        tree = cKDTree(lifted)
        return lambda x: growth * tree.query(x)[0]

    fields = [field(rows, growth) for rows, growth in sources if len(rows)]

    def size(x: np.ndarray) -> np.ndarray:
        space, result = np.zeros((len(x), 3)), np.full(len(x), cap)
        space[:, :2] = x
        for one in fields:
            result = np.minimum(result, one(space))
        return result

    return size


def _extract(gmsh: Any) -> tuple[np.ndarray, list, dict]:
    mesh = gmsh.model.mesh
    labels, points, _ = mesh.getNodes()
    order = np.argsort(labels)

    def blocks(dimension: int, entity: int = -1) -> Any:
        for kind, _, nodes in zip(*mesh.getElements(dimension, entity)):
            name, _, degree, count, _, corners = mesh.getElementProperties(kind)
            yield name, degree, order[np.searchsorted(labels, nodes, sorter=order)].reshape(-1, count), corners

    top = next((d for d in (3, 2, 1) if len(mesh.getElementTypes(d))), 1)
    tags: dict[str, list[np.ndarray]] = {}
    for dimension, group in gmsh.model.getPhysicalGroups(top - 1):
        rows = tags.setdefault(gmsh.model.getPhysicalName(dimension, group) or str(group), [])
        for entity in gmsh.model.getEntitiesForPhysicalGroup(dimension, group):
            rows += [nodes[:, :corners] for _, _, nodes, corners in blocks(dimension, entity)]
    # As in Gmsh's own files, groups of the top dimension say which regions make the domain.
    groups = gmsh.model.getPhysicalGroups(top) if Path("input.geo").exists() else []
    regions = sorted({entity for group in groups for entity in gmsh.model.getEntitiesForPhysicalGroup(*group)})
    return points.reshape(-1, 3), [block[:3] for region in regions or [-1] for block in blocks(top, region)], tags


if __name__ == "__main__":
    import gmsh

    name, arguments = pickle.load(sys.stdin.buffer)
    gmsh.initialize(readConfigFiles=False, interruptible=False)
    gmsh.option.setNumber("General.Terminal", 0)
    globals()[name](gmsh, *arguments)
    Path("result").write_bytes(pickle.dumps(_extract(gmsh)))
    os._exit(0)  # Freeing a large model takes longer than meshing it.
