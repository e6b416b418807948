"""Forward models from any weak form, and the spaces and priors of their unknowns."""
