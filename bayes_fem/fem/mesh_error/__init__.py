"""The distance of a finite-element posterior from that of the continuum: docs/mesh-error.md."""
