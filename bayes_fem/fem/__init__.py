"""The finite-element discretisation, on DOLFINx."""
