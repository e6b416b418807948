"""The `bayes-fem` program: it reads a problem file, calls the library and reports the results.

Each part imports only from those below it in this list.

- `cli`, `interruption`, `launch`: the entry point, the exit status, Ctrl-C and a wrong launcher.
- `commands`: one module for each subcommand.
- `outputs`: the quantities that `solve` computes from a posterior.
- `solving`: the steps from a problem file to its posterior.
- `study`: what the commands `refine` and `contraction` share.
- `reporting`: the report of a run, and its messages on the terminal.
- `building`: the mesh, operators, prior and data that a problem file describes.
- `problem_file`: the keys of the TOML file, and reading it.
"""
