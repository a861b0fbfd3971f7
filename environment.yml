# What the C++ build needs. environment-python.yml and environment-dev.yml add to it.
channels:
  - conda-forge
dependencies:
  - gxx=14
  - sysroot_linux-64=2.28 # Old enough for a portable wheel. On Arm, sysroot_linux-aarch64.
  - cmake=4.4
  - ninja=1.13
  - openmpi=5
  - libhwy=1.4
  - fmt=12.1
  - cli11=2.6
  - toml11=4.4
  - nlohmann_json=3.12
  - xxhash=0.8
  - libnuma=2
