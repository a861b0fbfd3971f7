# libturnout_mpi.so is all of turnout that depends on which MPI there is. This folder also builds
# alone, in seconds, for a turnout that was built with another MPI or with none: `make mpi`.
cmake_minimum_required(VERSION 3.25)
if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  project(turnout_mpi LANGUAGES CXX)
  if(MPI_CXX_COMPILER)  # Or the libmpi of an MPI in CMAKE_PREFIX_PATH is linked in place of its own.
    set(CMAKE_FIND_USE_CMAKE_ENVIRONMENT_PATH OFF)
  endif()
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI 3 REQUIRED COMPONENTS CXX)
endif()

add_library(turnout_mpi MODULE calls.cpp)
target_compile_features(turnout_mpi PRIVATE cxx_std_17)
target_include_directories(turnout_mpi PRIVATE ../..)
target_link_libraries(turnout_mpi PRIVATE MPI::MPI_CXX)
set_target_properties(turnout_mpi PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON
  LIBRARY_OUTPUT_DIRECTORY "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
