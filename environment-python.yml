# Installed beside environment.yml by `make`: the Python package, with its `data` extra.
channels:
  - conda-forge
dependencies:
  - python=3.12 # From 3.12, one build of the module serves every later Python.
  - nanobind=2.12
  - transformers=5.17
  - jinja2=3.1
  - pyarrow=25 # PyPI's loads the system's libstdc++, which is too old for the tests' PyTorch.
  - pip
  - pip:
      - ijson==3.6.*
