"""The principal eigenpair to 1e-6, on the L-shape and in a ball, beside DOLFINx and SLEPc scripts.

Each figure is the processor time of a whole process, with its mesher, once its forms are compiled. A peer is handed
the coarsest resolution found to reach 1e-6, and estimates no error. The plain one has quadratic elements, and the tuned
one the best degree. Both grade the L-shape's mesh: uniform quadratic cells would need about 10⁸ unknowns.
"""

import os
import subprocess
import sys
import tempfile
from math import pi
from pathlib import Path

EXACT = {"l_shape": 9.6397238440219, "ball": pi**2}
CORNERS = [[0, 0], [2, 0], [2, 1], [1, 1], [1, 2], [0, 2]]
PEERS = {  # degree, and the size of cells
    "l_shape": {"plain": (2, 0.04), "tuned": (4, 0.4)},
    "ball": {"plain": (2, 0.085), "tuned": (4, 0.5)},
}
BALL = 'SetFactory("OpenCASCADE"); Sphere(1) = {0, 0, 0, 1}; Mesh.MeshSizeMax = 0.5; Mesh.ElementOrder = 4;\n'


def ours(shape: str) -> tuple[float, int]:
    import zakai

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "ball.geo").write_text(BALL)
        domain = zakai.Polygon(CORNERS) if shape == "l_shape" else zakai.Mesh(Path(folder, "ball.geo"))
    found = zakai.eigen(zakai.Diffusion(domain, sigma=2**0.5, boundary="absorbing"), tolerance=1e-6)
    return found.rates[0], found.unknowns


def peer(shape: str, degree: int, size: float) -> tuple[float, int]:
    import gmsh
    import ufl
    from dolfinx import fem, io, mesh
    from dolfinx.fem.petsc import assemble_matrix
    from mpi4py import MPI
    from slepc4py import SLEPc

    gmsh.initialize()
    gmsh.option.setNumber("General.Terminal", 0)
    gmsh.option.setNumber("Mesh.MeshSizeMax", size)
    occ, d = gmsh.model.occ, 2 if shape == "l_shape" else 3
    if d == 2:
        points = [occ.addPoint(x, y, 0) for x, y in CORNERS]
        occ.addPlaneSurface([occ.addCurveLoop([occ.addLine(a, b) for a, b in zip(points, points[1:] + points[:1])])])
        gmsh.option.setNumber("Mesh.MeshSizeExtendFromBoundary", 0)
        gmsh.model.mesh.field.add("MathEval", 1)
        gmsh.model.mesh.field.setString(1, "F", f"{2 * size} * ((x-1)^2 + (y-1)^2)^{0.5 - 0.3 / degree} + 2e-5")
        gmsh.model.mesh.field.setAsBackgroundMesh(1)
    else:
        occ.addSphere(0, 0, 0, 1)
    occ.synchronize()
    gmsh.model.addPhysicalGroup(d, [1])
    gmsh.model.mesh.generate(d)
    gmsh.model.mesh.setOrder(1 if d == 2 else degree)
    domain = io.gmsh.model_to_mesh(gmsh.model, MPI.COMM_SELF, 0, gdim=d).mesh
    domain.topology.create_connectivity(d - 1, d)

    space = fem.functionspace(domain, ("Lagrange", degree))
    walls = fem.locate_dofs_topological(space, d - 1, mesh.exterior_facet_indices(domain.topology))
    u, v, dx = ufl.TrialFunction(space), ufl.TestFunction(space), ufl.dx(degree=2 * degree + 2 * (d == 3))
    conditions = [fem.dirichletbc(0.0, walls, space)]
    stiffness = assemble_matrix(fem.form(ufl.dot(ufl.grad(u), ufl.grad(v)) * dx), conditions)
    mass = assemble_matrix(fem.form(u * v * dx), conditions, diag=0.0)
    stiffness.assemble()
    mass.assemble()

    solver = SLEPc.EPS().create(MPI.COMM_SELF)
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


def measure(shape: str, *resolution: float) -> tuple[float, float, int]:
    """Seconds, relative error and unknowns."""
    before = sum(os.times()[2:4])
    printed = subprocess.check_output([sys.executable, __file__, shape, *map(str, resolution)], text=True).split()
    return sum(os.times()[2:4]) - before, abs(float(printed[-2]) / EXACT[shape] - 1), int(printed[-1])


def main() -> None:
    for shape, peers in PEERS.items():
        measure(shape)  # compiles the forms
        seconds, error, unknowns = measure(shape)
        print(f"{shape}, zakai: {seconds:.2f} s, error {error:.1e}, {unknowns} unknowns", flush=True)
        for name, (degree, size) in peers.items():
            measure(shape, degree, 1.0)
            theirs, error, unknowns = measure(shape, degree, size)
            print(f"{shape}, {name} script: {theirs:.2f} s, error {error:.1e}, {unknowns} unknowns")
            print(f"{shape}, speed beside the {name} script: {theirs / seconds:.2f}x", flush=True)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        print(*(ours(sys.argv[1]) if len(sys.argv) == 2 else peer(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]))))
