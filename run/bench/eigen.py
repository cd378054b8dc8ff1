"""The principal eigenpair to 1e-6, on the L-shape and in a ball, beside DOLFINx and SLEPc scripts.

Each figure is the processor time of a whole process, with its mesher, once its forms are compiled. A peer estimates no
error, and is handed about the coarsest cells that reach 1e-6. The plain one's degree is low, the tuned one's the best.
Both grade the L-shape's mesh. The uniform one does not, and is stopped far short of 1e-6, so its ratio is only a bound.
zakai meshes the L-shape itself and is handed a coarse ball; it holds the moments of both laws to 1e-6 too.
"""

import os
import subprocess
import sys
from math import pi

from measure import report_race

EXACT = {"l_shape": 9.6397238440219, "ball": pi**2}
CORNERS = [[0, 0], [2, 0], [2, 1], [1, 1], [1, 2], [0, 2]]
TARGETS = {("l_shape", "plain"): 10, ("ball", "plain"): 2}
PEERS = {  # degree, and the size of cells
    "l_shape": {"uniform": (2, 0.007), "plain": (2, 0.045), "tuned": (4, 0.25)},
    "ball": {"plain": (3, 0.13), "tuned": (4, 0.5)},
}


def meshed(shape: str, degree: int, size: float, graded: bool = False):
    """A DOLFINx mesh by Gmsh. The ball's cells are curved to the degree."""
    import basix.ufl
    import gmsh
    import numpy as np
    from dolfinx import mesh
    from mpi4py import MPI

    gmsh.initialize()
    gmsh.option.setNumber("General.Terminal", 0)
    gmsh.option.setNumber("Mesh.MeshSizeMax", size)
    occ, made, (d, order) = gmsh.model.occ, gmsh.model.mesh, (2, 1) if shape == "l_shape" else (3, degree)
    if d == 2:
        points = [occ.addPoint(x, y, 0) for x, y in CORNERS]
        occ.addPlaneSurface([occ.addCurveLoop([occ.addLine(a, b) for a, b in zip(points, points[1:] + points[:1])])])
    else:
        occ.addSphere(0, 0, 0, 1)
    if graded and d == 2:
        gmsh.option.setNumber("Mesh.MeshSizeExtendFromBoundary", 0)
        made.field.add("MathEval", 1)
        made.field.setString(1, "F", f"{2 * size} * ((x-1)^2 + (y-1)^2)^{0.5 - 0.3 / degree} + 2e-5")
        made.field.setAsBackgroundMesh(1)
    occ.synchronize()
    made.generate(d)
    made.setOrder(order)
    (kind,), _, (nodes,) = made.getElements(d)
    labels, x, _ = made.getNodes()
    points, places = np.zeros((labels.max() + 1, d)), made.getElementProperties(kind)[4].reshape(-1, d)
    points[labels] = x.reshape(-1, 3)[:, :d]
    gmsh.finalize()
    cell, variant = ("triangle", "tetrahedron")[d - 2], basix.LagrangeVariant.equispaced
    element = basix.ufl.element("Lagrange", cell, order, variant, shape=(d,))
    turn = abs(element.basix_element.points[:, None] - places).sum(2).argmin(1)
    return mesh.create_mesh(MPI.COMM_WORLD, nodes.reshape(-1, len(turn))[:, turn].astype(np.int64), element, points)


def ours(shape: str) -> tuple[float, int]:
    import zakai

    domain = zakai.Polygon(CORNERS) if shape == "l_shape" else meshed(shape, 4, 0.28)
    found = zakai.eigen(zakai.Diffusion(domain, sigma=2**0.5, boundary="absorbing"), tolerance=1e-6)
    return found.rates[0], found.unknowns


def peer(shape: str, name: str, widening: str) -> tuple[float, int]:
    import ufl
    from dolfinx import fem, mesh
    from dolfinx.fem.petsc import assemble_matrix
    from slepc4py import SLEPc

    degree, size = PEERS[shape][name]
    domain = meshed(shape, degree, size * float(widening), name != "uniform")
    d = domain.topology.dim
    domain.topology.create_connectivity(d - 1, d)
    space = fem.functionspace(domain, ("Lagrange", degree))
    walls = fem.locate_dofs_topological(space, d - 1, mesh.exterior_facet_indices(domain.topology))
    u, v, dx = ufl.TrialFunction(space), ufl.TestFunction(space), ufl.dx(degree=2 * degree + 2 * (d == 3))
    conditions = [fem.dirichletbc(0.0, walls, space)]
    stiffness = assemble_matrix(fem.form(ufl.dot(ufl.grad(u), ufl.grad(v)) * dx), conditions)
    mass = assemble_matrix(fem.form(u * v * dx), conditions, diag=0.0)
    stiffness.assemble()
    mass.assemble()

    solver = SLEPc.EPS().create(domain.comm)
    solver.setOperators(stiffness, mass)
    solver.setProblemType(SLEPc.EPS.ProblemType.GHEP)
    solver.setTarget(0.0)
    solver.setWhichEigenpairs(SLEPc.EPS.Which.TARGET_MAGNITUDE)
    solver.getST().setType("sinvert")
    factors = solver.getST().getKSP().getPC()
    factors.setType("cholesky")
    factors.setFactorSolverType("mumps")
    solver.solve()
    return solver.getEigenvalue(0).real, space.dofmap.index_map.size_global


def measure(shape: str, *arguments: str) -> tuple[float, float, int]:
    """Seconds, relative error and unknowns."""
    before = sum(os.times()[2:4])
    printed = subprocess.check_output([sys.executable, __file__, shape, *arguments], text=True).split()
    return sum(os.times()[2:4]) - before, abs(float(printed[-2]) / EXACT[shape] - 1), int(printed[-1])


def main() -> None:
    for shape, peers in PEERS.items():
        measure(shape)  # compiles the forms
        seconds, error, unknowns = measure(shape)
        print(f"{shape}, zakai: {seconds:.2f} s, error {error:.1e}, {unknowns} unknowns", flush=True)
        for name in peers:
            measure(shape, name, "10")
            theirs, error, unknowns = measure(shape, name, "1")
            note = f"its error {error:.1e} on {unknowns:,} unknowns"
            report_race(shape, seconds, theirs, f"the {name} script", TARGETS.get((shape, name), 0), note)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        print(*(ours(sys.argv[1]) if len(sys.argv) == 2 else peer(*sys.argv[1:])))
