# libturnout_cuda.so. It needs nothing else of turnout's, so it also builds alone.
cmake_minimum_required(VERSION 3.25)
project(turnout_cuda LANGUAGES NONE)

include(CheckLanguage)
if(NOT CMAKE_CUDA_HOST_COMPILER AND DEFINED ENV{CXX})
  set(CMAKE_CUDA_HOST_COMPILER $ENV{CXX})
endif()
set(CMAKE_CUDA_ARCHITECTURES 80)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  unset(CMAKE_CUDA_COMPILER CACHE)
  message(FATAL_ERROR "turnout's GPU kernels need nvcc 12.8 or later, on PATH or named in CUDACXX.")
endif()
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8)
  message(FATAL_ERROR "turnout's GPU kernels need nvcc 12.8 or later, not ${CMAKE_CUDA_COMPILER_VERSION}.")
endif()
find_path(CUTLASS_INCLUDE_DIR cutlass/version.h)
if(NOT CUTLASS_INCLUDE_DIR)
  message(FATAL_ERROR "turnout's GPU kernels need CUTLASS 4.3. Install it (conda-forge: cutlass), "
    "or name its include folder in CUTLASS_INCLUDE_DIR.")
endif()
find_program(CMAKE_CUDA_COMPILER_LAUNCHER ccache)
if(NOT CMAKE_CUDA_COMPILER_LAUNCHER)
  set(CMAKE_CUDA_COMPILER_LAUNCHER "")
endif()

# Of each row of instances.h. Code for 90a and 100a runs on those alone.
set(architectures 100a 100a 100a 100a 100a 90a 90a 90a 90a 90a 80 80 80 80)
set(TURNOUT_CUDA_INSTANCES "" CACHE STRING "The rows of instances.h to build; by default, all")
set(instances "${TURNOUT_CUDA_INSTANCES}")
if(instances STREQUAL "")
  set(instances 0 1 2 3 4 5 6 7 8 9 10 11 12 13)
endif()
list(JOIN instances ", " built)
file(CONFIGURE OUTPUT built_instances.h CONTENT "#define TURNOUT_BUILT_INSTANCES ${built}\n")

# The host's flags are not nvcc's.
set_directory_properties(PROPERTIES COMPILE_OPTIONS "" LINK_OPTIONS "")
function(turnout_compile_for target architectures)
  set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES "${architectures}" CUDA_STANDARD 20
    POSITION_INDEPENDENT_CODE ON CUDA_VISIBILITY_PRESET hidden)
  target_include_directories(${target} PRIVATE ../../.. ${CMAKE_CURRENT_BINARY_DIR})
  target_include_directories(${target} SYSTEM PRIVATE ${CUTLASS_INCLUDE_DIR})
  # Without NDEBUG, CUTLASS's assertions serialise wgmma. Uncompressed, the PTX can be checked.
  target_compile_definitions(${target} PRIVATE NDEBUG)
  target_compile_options(${target} PRIVATE -O2 --expt-relaxed-constexpr -Xfatbin=-compress=false)
endfunction()

add_library(turnout_cuda MODULE library.cu)
turnout_compile_for(turnout_cuda "80;90-real;100-real")
target_link_options(turnout_cuda PRIVATE -static-libstdc++ -static-libgcc LINKER:--exclude-libs,ALL
  LINKER:--no-undefined)
set_target_properties(turnout_cuda PROPERTIES SKIP_BUILD_RPATH ON)
foreach(number IN LISTS instances)
  list(GET architectures ${number} architecture)
  string(REPLACE a "" plain ${architecture})
  add_library(turnout_cuda_${number} OBJECT instance.cu)
  turnout_compile_for(turnout_cuda_${number} ${architecture})
  target_compile_definitions(turnout_cuda_${number} PRIVATE TURNOUT_INSTANCE=${number}
    TURNOUT_ARCHITECTURE=${plain})
  target_sources(turnout_cuda PRIVATE $<TARGET_OBJECTS:turnout_cuda_${number}>)
endforeach()
