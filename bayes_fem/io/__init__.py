"""Readers and writers of file formats. Nothing here knows about problem files.

Users call `expressions`, `tables`, `meshes`, `meshing`, `outlines`, `fields`, `grids`,
`grid_output` and `results`. The other modules and the subpackages do the work behind those.
"""
