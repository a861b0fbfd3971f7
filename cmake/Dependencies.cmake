# Each dependency is taken from the system if it is there and new enough, and else fetched.
include(FetchContent)

function(turnout_dependency name minimum url)
  find_package(${name} ${minimum} CONFIG QUIET GLOBAL)
  if(${name}_FOUND)
    return()
  endif()
  message(STATUS "${name} ${minimum} or later is not installed; fetching ${url}")
  FetchContent_Declare(${name} URL ${url} DOWNLOAD_EXTRACT_TIMESTAMP OFF SYSTEM)
  set(BUILD_SHARED_LIBS OFF)
  set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)
  foreach(switch IN LISTS ARGN)
    set(${switch} OFF CACHE BOOL "")
  endforeach()
  FetchContent_MakeAvailable(${name})
  string(TOLOWER ${name} lower)
  # Keeps its install rules, and the targets that we do not link, out of our build.
  set_property(DIRECTORY ${${lower}_SOURCE_DIR} PROPERTY EXCLUDE_FROM_ALL ON)
endfunction()

set(github https://github.com)
find_package(OpenMP REQUIRED COMPONENTS CXX)
turnout_dependency(hwy 1.4 ${github}/google/highway/archive/refs/tags/1.4.0.tar.gz
  HWY_ENABLE_CONTRIB HWY_ENABLE_EXAMPLES HWY_ENABLE_INSTALL HWY_ENABLE_TESTS)
if(NOT TARGET hwy::hwy)
  add_library(hwy::hwy ALIAS hwy)
endif()
turnout_dependency(fmt 9 ${github}/fmtlib/fmt/archive/refs/tags/12.1.0.tar.gz FMT_INSTALL)
turnout_dependency(CLI11 2.1 ${github}/CLIUtils/CLI11/archive/refs/tags/v2.6.0.tar.gz)
turnout_dependency(tomlplusplus 3.3 ${github}/marzer/tomlplusplus/archive/refs/tags/v3.4.0.tar.gz)
turnout_dependency(nlohmann_json 3.11 ${github}/nlohmann/json/releases/download/v3.12.0/json.tar.xz)

# Only xxHash's header is used, and most packages of it have no CMake files.
find_path(XXHASH_INCLUDE_DIR xxhash.h)
if(NOT XXHASH_INCLUDE_DIR)
  FetchContent_Declare(xxhash URL ${github}/Cyan4973/xxHash/archive/refs/tags/v0.8.3.tar.gz
    DOWNLOAD_EXTRACT_TIMESTAMP OFF)
  FetchContent_MakeAvailable(xxhash)
  set(XXHASH_INCLUDE_DIR ${xxhash_SOURCE_DIR})
endif()

if(TURNOUT_BUILD_TESTS)
  turnout_dependency(GTest 1.12 ${github}/google/googletest/archive/refs/tags/v1.17.0.tar.gz
    INSTALL_GTEST)
endif()
