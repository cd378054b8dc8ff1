"""Field files, as VTK's own readers see them."""

from xml.etree import ElementTree

import numpy as np
import pytest
from vtkmodules.util.numpy_support import vtk_to_numpy
from vtkmodules.vtkFiltersVerdict import vtkCellSizeFilter
from vtkmodules.vtkIOXML import vtkXMLUnstructuredGridReader

import zakai
from shapes import unit_mesh
from zakai.methods.output.report import Report


@pytest.mark.parametrize(
    ("kind", "dimension"), [("box", 1), ("box", 2), ("box", 3), ("triangle", 2), ("tetrahedron", 3), ("hexahedron", 3)]
)
def test_vtk_reads_the_density_on_cells_that_fill_the_domain(kind, dimension, tmp_path):
    domain, cells = ([[0, 1]] * dimension, 3) if kind == "box" else (unit_mesh(kind), None)
    model = zakai.Diffusion(domain, sigma=0.6, prior="1 + cos(pi*x)/2", boundary="reflecting")
    with Report(tmp_path) as report:
        law = zakai.filter(model, times=[0.1, 0.5], solver=zakai.Solver(cells=cells, degree=3)).filter
        report.law("filter", law, picture=False)
    steps = list(ElementTree.parse(tmp_path / "filter.pvd").iter("DataSet"))
    assert [float(step.get("timestep")) for step in steps] == [0.1, 0.5]
    for step, t in zip(steps, [0.1, 0.5]):
        reader, sizes = vtkXMLUnstructuredGridReader(file_name=str(tmp_path / step.get("file"))), vtkCellSizeFilter()
        grid = (reader >> sizes).update().output
        x, density = vtk_to_numpy(grid.GetPoints().GetData())[:, 0], grid.GetPointData().GetArray("density")
        exact = 1 + np.cos(np.pi * x) / 2 * np.exp(-0.18 * np.pi**2 * t)
        assert vtk_to_numpy(density) == pytest.approx(exact, abs=5e-3)
        measures = vtk_to_numpy(grid.GetCellData().GetArray(("Length", "Area", "Volume")[dimension - 1]))
        assert measures.min() > 0 and measures.sum() == pytest.approx(1)
