# Finds a compiler that will do, or says how to get one.
set(TURNOUT_CONDA_HINT
  "build in a conda environment made from turnout's environment.yml, as docs/install.md shows")

function(turnout_needs what debian_package)
  message(FATAL_ERROR "turnout needs ${what}. Install it (on Debian or Ubuntu: apt install "
    "${debian_package}), or ${TURNOUT_CONDA_HINT}.")
endfunction()

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  unset(CMAKE_CXX_COMPILER CACHE)
  turnout_needs("a working C++ compiler, GCC 12 or later" g++)
endif()
enable_language(CXX)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12)
  turnout_needs("GCC 12 or later, named in CXX, and not ${CMAKE_CXX_COMPILER_VERSION}" g++-12)
endif()

find_package(OpenMP COMPONENTS CXX)
if(NOT OpenMP_CXX_FOUND)
  turnout_needs("OpenMP, which comes with GCC" g++)
endif()
