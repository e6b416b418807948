"""Problems in time: the heat and advection–diffusion equations, and priors in space and time."""
