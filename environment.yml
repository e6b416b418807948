name: bayes-fem
channels:
  - conda-forge
dependencies:
  - python=3.12
  - fenics-dolfinx=0.11
  - mpich
  - petsc=*=real*
  - libblas=*=*openblas
  - petsc4py
  - mpi4py
  - numpy
  - scipy
  - scikit-sparse>=0.5
  - h5py
  - meshio
  - python-gmsh
  - vtk-base
  - matplotlib-base
  - pydantic
  - pytest
  - pytest-timeout
  - pytest-xdist
  - hypothesis
  - arviz
  - ruff
  - mypy
  - pip
