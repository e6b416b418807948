# What the tests, the checks and the API reference need beside environment.yml.
channels:
  - conda-forge
dependencies:
  - pytest
  - pytest-timeout
  - pytest-xdist
  - hypothesis
  - arviz
  - ruff
  - mypy
  - sphinx
