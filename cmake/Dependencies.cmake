# Each dependency is taken from the system if it is there and new enough, and else fetched.
include(FetchContent)

# Downloads by itself, because FetchContent's own failure would not say what to install.
# The arguments after `sha256` are the dependency's options to switch off, or HEADERS_ONLY to leave
# its CMake files unread.
function(turnout_fetch name what debian_package project_path sha256)
  string(TOUPPER ${name} upper)
  set(url https://github.com/${project_path}.tar.gz)
  set(archive ${CMAKE_BINARY_DIR}/downloads/${sha256}.tar.gz)
  if(NOT FETCHCONTENT_SOURCE_DIR_${upper} AND NOT EXISTS ${archive})
    message(STATUS "${what} is not installed; fetching ${url}")
    file(DOWNLOAD ${url} ${archive}.part STATUS status INACTIVITY_TIMEOUT 30)
    list(POP_FRONT status code)
    if(NOT code EQUAL 0)
      turnout_needs("${what}, and could not download ${url} (${status})" ${debian_package})
    endif()
    file(RENAME ${archive}.part ${archive})
  endif()
  cmake_parse_arguments(fetch HEADERS_ONLY "" "" ${ARGN})
  set(project_folder .)
  if(fetch_HEADERS_ONLY)
    set(project_folder include)
  endif()
  FetchContent_Declare(${name} SYSTEM URL ${archive} URL_HASH SHA256=${sha256}
    SOURCE_SUBDIR ${project_folder} DOWNLOAD_EXTRACT_TIMESTAMP OFF)
  set(BUILD_SHARED_LIBS OFF)
  set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)
  foreach(switch IN LISTS fetch_UNPARSED_ARGUMENTS)
    set(${switch} OFF CACHE BOOL "")
  endforeach()
  FetchContent_MakeAvailable(${name})
  FetchContent_GetProperties(${name} SOURCE_DIR folder)
  if(EXISTS ${folder}/${project_folder}/CMakeLists.txt)
    # Keeps its install rules, and the targets that we do not link, out of our build.
    set_property(DIRECTORY ${folder} PROPERTY EXCLUDE_FROM_ALL ON)
  endif()
endfunction()

function(turnout_dependency name minimum)
  find_package(${name} ${minimum} CONFIG QUIET GLOBAL)
  if(NOT ${name}_FOUND)
    turnout_fetch(${name} "${name} ${minimum} or later" ${ARGN})
  endif()
endfunction()

turnout_dependency(hwy 1.4 "libhwy-dev, if it is that new" google/highway/archive/refs/tags/1.4.0
  e72241ac9524bb653ae52ced768b508045d4438726a303f10181a38f764a453c
  HWY_ENABLE_CONTRIB HWY_ENABLE_EXAMPLES HWY_ENABLE_INSTALL HWY_ENABLE_TESTS)
if(NOT TARGET hwy::hwy)
  add_library(hwy::hwy ALIAS hwy)
endif()
turnout_dependency(fmt 9 libfmt-dev fmtlib/fmt/archive/12.1.0
  ea7de4299689e12b6dddd392f9896f08fb0777ac7168897a244a6d6085043fea FMT_INSTALL)
turnout_dependency(CLI11 2.1 libcli11-dev CLIUtils/CLI11/archive/v2.6.2
  c6ea6b2e5608b3ea8617999bd5f47420c71b2ebdb8dc4767c1034d1da5785711)
turnout_dependency(toml11 4.4 "libtoml11-dev, if it is that new"
  ToruNiina/toml11/archive/refs/tags/v4.4.0
  815bfe6792aa11a13a133b86e7f0f45edc5d71eb78f5fb6686c49c7f792b9049 TOML11_INSTALL)
turnout_dependency(nlohmann_json 3.11 nlohmann-json3-dev nlohmann/json/archive/v3.12.0
  4b92eb0c06d10683f7447ce9406cb97cd4b453be18d7279320f7b2f025c10187)

# Only xxHash's header is used, and most packages of it have no CMake files.
find_path(XXHASH_INCLUDE_DIR xxhash.h)
if(NOT XXHASH_INCLUDE_DIR)
  turnout_fetch(xxhash xxHash libxxhash-dev Cyan4973/xxHash/archive/v0.8.3
    aae608dfe8213dfd05d909a57718ef82f30722c392344583d3f39050c7f29a80)
  FetchContent_GetProperties(xxhash SOURCE_DIR XXHASH_INCLUDE_DIR)
endif()

find_package(Threads REQUIRED)
# MPI belongs to the cluster, so it is never fetched.
if(NOT TURNOUT_MPI STREQUAL "OFF")
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI 3 COMPONENTS CXX)
  if(NOT MPI_FOUND AND NOT TURNOUT_MPI STREQUAL "AUTO")
    turnout_needs("MPI 3 or later, because TURNOUT_MPI is ${TURNOUT_MPI}" libopenmpi-dev)
  endif()
endif()

if(TURNOUT_BUILD_TESTS)
  turnout_dependency(GTest 1.12 libgtest-dev google/googletest/archive/refs/tags/v1.17.0
    65fab701d9829d38cb77c14acdc431d2108bfdbf8979e40eb8ae567edf10b27c INSTALL_GTEST)
endif()

if(TURNOUT_BUILD_PYTHON)
  find_package(Python 3.10 COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
  if(NOT Python_FOUND)
    turnout_needs("Python 3.10 or later with its headers" python3-dev)
  endif()
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_package(nanobind CONFIG QUIET)
  if(NOT nanobind_FOUND)
    message(FATAL_ERROR "turnout needs nanobind: ${Python_EXECUTABLE} -m pip install nanobind")
  endif()
endif()
