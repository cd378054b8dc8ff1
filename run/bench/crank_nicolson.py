"""A DOLFINx filter with no error control, handed about the cheapest resolution that reaches each problem's error.

    python crank_nicolson.py PROBLEM DATA.csv MEANS.csv

The Fokker–Planck operator is assembled once on simplices, and stepped by Crank–Nicolson: with one LU factorisation, or
in three dimensions with BiCGStab and ILU from the last step's density.
"""

import sys

import numpy as np
import ufl
from dolfinx import fem, mesh
from dolfinx.fem import petsc
from mpi4py import MPI
from petsc4py import PETSc
from problems import PROBLEMS

RESOLUTIONS = {"well": (16, 4, 6), "duffing": (24, 3, 5), "rotor": (18, 2, 2)}  # cells a side, degree, steps a gap


def box(sides, cells):
    if len(sides) == 1:
        return mesh.create_interval(MPI.COMM_SELF, cells, sides[0])
    create = mesh.create_rectangle if len(sides) == 2 else mesh.create_box
    return create(MPI.COMM_SELF, np.array(sides).T.copy(), len(sides) * [cells])


def main(name, source, target):
    problem, (cells, degree, steps) = PROBLEMS[name], RESOLUTIONS[name]
    space = fem.functionspace(box(problem.box, cells), ("Lagrange", degree))
    u, v, x = ufl.TrialFunction(space), ufl.TestFunction(space), ufl.SpatialCoordinate(space.mesh)
    drift, diffusion = ufl.as_vector(problem.drift(*x)), ufl.as_matrix(np.diag(np.square(problem.sigma) / 2).tolist())
    change = problem.gap / (2 * steps) * ufl.dot(drift * u - diffusion * ufl.grad(u), ufl.grad(v))
    implicit = petsc.assemble_matrix(fem.form((u * v - change) * ufl.dx))
    explicit = petsc.assemble_matrix(fem.form((u * v + change) * ufl.dx))
    implicit.assemble()
    explicit.assemble()

    ksp, direct = PETSc.KSP().create(MPI.COMM_SELF), len(x) < 3
    ksp.setOperators(implicit)
    ksp.setType("preonly" if direct else "bcgs")
    ksp.pc.setType("lu" if direct else "ilu")
    ksp.setInitialGuessNonzero(not direct)

    points = space.tabulate_dof_coordinates()
    integrals = np.array([fem.assemble_vector(fem.form(f * v * ufl.dx)).array for f in (*x, 1)])
    seen, scale = points[:, 0].copy(), -0.5 / problem.noise**2
    law, right = explicit.createVecs()
    law.array = np.exp(-2 * np.square(points).sum(1))
    values = np.loadtxt(source, delimiter=",", skiprows=1, usecols=1)
    moments = np.empty((len(values), len(integrals)))
    for value, row in zip(values.tolist(), moments):
        for _ in range(steps):
            explicit.mult(law, right)
            ksp.solve(right, law)
        density = law.array
        density *= np.exp(scale * (seen - value) ** 2)
        np.dot(integrals, density, out=row)
        density /= row[-1]
    np.savetxt(target, moments[:, :-1] / moments[:, -1:], "%.9g", ",")


if __name__ == "__main__":
    main(*sys.argv[1:])
