name: fem_inverse
channels:
  - conda-forge
dependencies:
  - python=3.12
  - fenics-dolfinx=0.11
  - mpich
  - libblas * *openblas
  - petsc4py
  - numpy
  - scipy
  - pandas
  - matplotlib-base
  - meshio=5.3
  - h5py
  - tqdm
  - scikit-learn
  - arviz
  - pytest
  - hypothesis
  - ruff
  - mypy
  - pip
  - pip:
      - checkpoint_schedules>=1.0.4,<2
      - import-linter
