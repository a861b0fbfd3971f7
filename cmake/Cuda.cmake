# Decides whether to build the CUDA back end, and finds nvcc and CUTLASS for it. It leaves
# cuda_architectures as a list such as 80;90, which is empty for a build without it.

# Those of this machine's GPUs that are new enough.
function(turnout_find_gpus result)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE listing RESULT_VARIABLE failed ERROR_QUIET TIMEOUT 60)
  set(found "")
  if(NOT failed)
    string(REGEX MATCHALL "[0-9]+\\.[0-9]" found "${listing}")
    list(TRANSFORM found REPLACE "\\." "")
    list(FILTER found EXCLUDE REGEX "^[1-7][0-9]$")
  endif()
  set(${result} "${found}" PARENT_SCOPE)
endfunction()

# Gives what is missing, or nothing. CMake's own check could only stop the whole build.
function(turnout_try_nvcc nvcc architectures result)
  set(${result} "nvcc 12.8 or later, on PATH or named in CUDACXX" PARENT_SCOPE)
  execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE banner ERROR_QUIET)
  if(NOT banner MATCHES "release ([0-9.]+)" OR CMAKE_MATCH_1 VERSION_LESS 12.8)
    return()
  endif()
  list(TRANSFORM architectures REPLACE "(.+)" "-gencode=arch=compute_\\1,code=sm_\\1")
  execute_process(COMMAND ${nvcc} -ccbin ${CMAKE_CUDA_HOST_COMPILER} -std=c++20 ${architectures}
    -include cublasLt.h -include cub/version.cuh -M -x cu /dev/null
    OUTPUT_QUIET ERROR_VARIABLE errors RESULT_VARIABLE failed)
  set(${result} "" PARENT_SCOPE)
  if(failed)
    set(${result} "an nvcc that knows these GPUs and this C++ compiler, with cuBLAS's and CUB's \
headers; ${nvcc} says: ${errors}" PARENT_SCOPE)
  endif()
endfunction()

function(turnout_is_new_cutlass result folder)
  file(READ ${folder}/cutlass/version.h text)
  string(REGEX MATCH "CUTLASS_MAJOR ([0-9]+).*CUTLASS_MINOR ([0-9]+)" ignored "${text}")
  if("${CMAKE_MATCH_1}.${CMAKE_MATCH_2}" VERSION_LESS 4.3)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

set(cuda_architectures "")
if(TURNOUT_CUDA AND NOT (TURNOUT_CUDA STREQUAL "AUTO" AND TURNOUT_SANITIZE))
  string(REGEX MATCHALL "[^;, ]+" cuda_architectures "${TURNOUT_CUDA_ARCHITECTURES}")
  list(TRANSFORM cuda_architectures REPLACE "^sm_|a$|\\." "")
  foreach(architecture IN LISTS cuda_architectures)
    if(NOT architecture MATCHES "^[0-9]+$" OR architecture LESS 80)
      message(FATAL_ERROR "TURNOUT_CUDA_ARCHITECTURES has ${architecture}. Give compute "
        "capabilities from 80 on, as in \"80;90;100\".")
    endif()
  endforeach()
  if(NOT cuda_architectures)
    turnout_find_gpus(cuda_architectures)
  endif()
  if(NOT cuda_architectures AND NOT TURNOUT_CUDA STREQUAL "AUTO")
    set(cuda_architectures 80 90 100)
  endif()
  list(REMOVE_DUPLICATES cuda_architectures)
endif()

if(cuda_architectures)
  if(DEFINED ENV{CUDAHOSTCXX})
    set(CMAKE_CUDA_HOST_COMPILER $ENV{CUDAHOSTCXX})
  elseif(NOT CMAKE_CUDA_HOST_COMPILER)
    set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
  endif()
  if(CMAKE_CUDA_COMPILER)
    set(nvcc ${CMAKE_CUDA_COMPILER})
  elseif(DEFINED ENV{CUDACXX})
    set(nvcc $ENV{CUDACXX})
  else()
    find_program(nvcc nvcc PATHS $ENV{CUDA_HOME}/bin /usr/local/cuda/bin NO_CACHE)
  endif()
  turnout_try_nvcc(${nvcc} "${cuda_architectures}" missing)
  if(missing AND TURNOUT_CUDA STREQUAL "AUTO")
    message(WARNING "This build will not use the GPU, because that needs ${missing}.")
    set(cuda_architectures "")
  elseif(missing)
    message(FATAL_ERROR "TURNOUT_CUDA is ${TURNOUT_CUDA}, which needs ${missing}.")
  endif()
endif()

if(NOT cuda_architectures)
  # One from an earlier configuration would be loaded, and never built again.
  file(REMOVE ${PROJECT_BINARY_DIR}/bin/libturnout_cuda.so)
  return()
endif()

message(STATUS "Building the CUDA back end for ${cuda_architectures}")
set(CMAKE_CUDA_COMPILER ${nvcc} CACHE FILEPATH "nvcc")
list(GET cuda_architectures 0 CMAKE_CUDA_ARCHITECTURES)
enable_language(CUDA)
# Each of CUTLASS's kernels takes a minute or so, and they seldom change.
find_program(ccache ccache NO_CACHE)
if(ccache AND NOT CMAKE_CUDA_COMPILER_LAUNCHER)
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${ccache})
endif()

find_path(CUTLASS_INCLUDE_DIR cutlass/version.h VALIDATOR turnout_is_new_cutlass)
if(NOT CUTLASS_INCLUDE_DIR)
  turnout_fetch(cutlass "CUTLASS 4.3 or later (or TURNOUT_CUDA=OFF)"
    "libcutlass-dev, if it is that new" NVIDIA/cutlass/archive/refs/tags/v4.3.5
    73d8c3914a6049ff5c43b7dfb9d70f26e44dc9e10e36049db5a999b9faf6dbf0 HEADERS_ONLY)
  FetchContent_GetProperties(cutlass SOURCE_DIR cutlass_folder)
  set(CUTLASS_INCLUDE_DIR ${cutlass_folder}/include)
endif()
