name: bayes-fem
# What bayes_fem needs to run. tools/development.yml adds what its tests and checks need.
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
  - numba
  - numpy
  - scipy
  - scikit-sparse>=0.5
  - h5py
  - meshio
  - python-gmsh
  # Its other build brings 400 MB of video libraries.
  - occt=*=novtk*
  - vtk-base
  - matplotlib-base
  - pydantic
  - arviz-stats
  - netcdf4
  - pyogrio
  - pyproj
  - python-calamine
  - rasterio
  - shapely
  - tqdm
  - xarray
  - pip
