"""Building the mesh, operators, prior and data that a problem file describes."""
