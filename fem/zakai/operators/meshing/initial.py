"""The first mesh of a domain, and a mesh's distribution over the ranks."""

from typing import Any

import basix.ufl
import dolfinx
import numpy as np
from mpi4py import MPI

from zakai.descriptions.domain import Mesh, Polygon
from zakai.descriptions.meshes.cells import Cells
from zakai.descriptions.meshes.topology import boundary, facets, find_sets
from zakai.parallel import on_root


def initial_cells(domain: Mesh | Polygon, comm: MPI.Comm = MPI.COMM_WORLD, focus: np.ndarray | None = None) -> Cells:
    """A domain's own cells, or else a coarse triangulation, the same on every rank. Collective.

    Near each row (x, y, size) of `focus` the triangulation aims at cells no larger than size + 0.3 · distance.
    """
    if domain.cells is not None:
        return domain.cells
    from zakai.operators.meshing.triangulate import triangulate

    return on_root(comm, lambda: triangulate(domain, focus))


def distribute(cells: Cells, comm: MPI.Comm) -> tuple[dolfinx.mesh.Mesh, dict[str, np.ndarray]]:
    """The DOLFINx mesh, without ghost cells, and this rank's facets for each tag. Collective.

    `mesh.topology.original_cell_index` gives each cell's row of `cells.nodes`. Ranks may be left without cells.
    """

    def share(array: np.ndarray) -> np.ndarray:
        return np.array_split(array, comm.size)[comm.rank]

    def partitioner(*_: Any) -> Any:
        owners = share(_bisect(cells.points[cells.nodes].mean(1), comm.size))
        return dolfinx.graph.adjacencylist(owners[:, None])._cpp_object

    variant, shape = basix.LagrangeVariant.equispaced, cells.points.shape[1:]
    element = basix.ufl.element("Lagrange", cells.kind, cells.degree, variant, shape=shape)
    mesh = dolfinx.mesh.create_mesh(
        comm, share(cells.nodes), element, share(cells.points), partitioner if comm.size > 1 else None
    )
    mesh.topology.create_connectivity(mesh.topology.dim - 1, mesh.topology.dim)
    return mesh, {name: _local_facets(cells, mesh, rows) for name, rows in cells.tags.items()}


def boundary_facets(cells: Cells, mesh: dolfinx.mesh.Mesh) -> np.ndarray:
    """This rank's facets on the boundary, for a mesh from `distribute`. Not collective.

    On intervals without ghosts, DOLFINx's `exterior_facet_indices` and `ds` count the vertices between ranks too.
    """
    return _local_facets(cells, mesh, boundary(cells))


def _local_facets(cells: Cells, mesh: dolfinx.mesh.Mesh, rows: np.ndarray) -> np.ndarray:
    topology = mesh.topology
    found = find_sets(rows, facets(cells)[topology.original_cell_index].reshape(-1, rows.shape[1]))
    return np.unique(topology.connectivity(topology.dim, topology.dim - 1).array[found[found >= 0]])


def _bisect(centres: np.ndarray, ranks: int) -> np.ndarray:
    """An owner for each cell, by recursive bisection of the longest axis."""
    owners = np.zeros(len(centres), dtype=np.int32)
    if ranks > 1 and len(centres) > 1:
        order = np.argsort(centres[:, np.ptp(centres, axis=0).argmax()], kind="stable")
        half = ranks // 2
        low, high = np.split(order, [max(1, len(order) * half // ranks)])
        owners[low], owners[high] = _bisect(centres[low], half), half + _bisect(centres[high], ranks - half)
    return owners
