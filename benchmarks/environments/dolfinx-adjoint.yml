name: dolfinx-adjoint
channels:
  - conda-forge
dependencies:
  - python=3.12
  - fenics-dolfinx=0.11
  - mpich
  - libblas * *openblas
  - petsc4py
  - scipy
  - pip
  - pip:
      - dolfinx-adjoint==0.4.*
