"""Readers and writers of file formats. Nothing here knows about problem files.

Users call `expressions`, `tables`, `meshes`, `meshing`, `fields` and `results`. The other modules
and the subpackages do the work behind those.
"""
