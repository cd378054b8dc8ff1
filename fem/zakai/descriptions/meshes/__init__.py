"""Unstructured meshes as plain arrays: from files, from Gmsh and from DOLFINx."""
