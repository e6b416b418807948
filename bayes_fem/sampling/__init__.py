"""Markov chain Monte Carlo for any density relative to white noise. It knows no PDE and no prior.

`run.py` leads the `chains` from their `starts` through the `warm_up` to the end, by the
`hamiltonian` transition about a `reference` Gaussian. `draws.py` summarises what they found.
"""
