"""Readers of gmsh, XDMF and VTK files, which give plain arrays on one process."""
