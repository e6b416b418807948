"""The inverse problem, its posterior, and all that is computed from that."""
