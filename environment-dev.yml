# Added by `make dev` and `make test`: tests, linters, and the peers we compare with.
channels:
  - conda-forge
dependencies:
  - gtest=1.17
  - onednn=3.13
  - clang-tools=22.1
  - clang-22=22.1 # For the built-in headers that clang-tidy needs.
  - cutlass=4.3
  - ccache=4
  - pytorch-cpu=2.13
  - pytest=9
  - pytest-xdist=3
  - ruff=0.16
  - patchelf=0.17
  - pip:
      - peft==0.22.* # conda-forge's is too old.
      - accelerate==1.16.*
      - auditwheel==6.*
      - mypy==2.*
      - datasets==5.2.*
      - trl==1.20.* # For the real chat templates that it ships.
      - tensorboard==2.22.*
