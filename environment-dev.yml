# Installed beside environment.yml by `make test`: tests, linters, and the peers we compare with.
channels:
  - conda-forge
dependencies:
  - gtest=1.17
  - onednn=3.13
  - clang-tools=22.1
  - clang-22=22.1 # For the built-in headers that clang-tidy needs.
  - python=3.12 # From 3.12, one build of the module serves every later Python.
  - cutlass=4.3
  - ccache=4
  - pytorch-cpu=2.13
  - transformers=5.17
  - pyarrow=25 # PyPI's loads the system's libstdc++, which is too old for this PyTorch.
  - pytest=9
  - pytest-xdist=3
  - ruff=0.16
  - nanobind=2.12
  - patchelf=0.17
  - pip
  - pip:
      - peft==0.22.* # conda-forge's is too old.
      - accelerate==1.16.*
      - auditwheel==6.*
      - mypy==2.*
      - ijson==3.6.*
      - datasets==5.2.*
      - trl==1.20.* # For the real chat templates that it ships.
      - tensorboard==2.22.*
