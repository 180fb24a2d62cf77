name: fem_inverse
channels:
  - conda-forge
dependencies:
  - python=3.12
  - fenics-dolfinx=0.11
  - mpich
  - libblas * *openblas
  - petsc4py
  - numpy=2.5
  - scipy=1.18
  - pandas=3.0
  - matplotlib-base=3.11
  - meshio=5.3
  - h5py
  - openpyxl
  - charset-normalizer
  - tqdm
  - scikit-learn=1.9
  - arviz=1.3
  - pytest
  - pytest-xdist
  - hypothesis
  - ruff=0.16
  - mypy=1.20
  - setuptools
  - pip
  - pip:
      - checkpoint_schedules>=1.0.4,<2
      - import-linter
