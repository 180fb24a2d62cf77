name: hippylib
channels:
  - conda-forge
dependencies:
  - python=3.11
  - fenics=2019.1.0
  - mpich
  - libblas * *openblas
  - scipy
  - matplotlib-base
  - pip
  - pip:
      - --no-deps
      - hippylib==3.2.*
