cmake_minimum_required(VERSION 3.25)
project(turnout VERSION 0.1.0 LANGUAGES CXX)

option(TURNOUT_BUILD_TESTS "Build the tests" OFF)
option(TURNOUT_BUILD_BENCHMARKS "Build the benchmarks, which need oneDNN" OFF)
option(TURNOUT_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(TURNOUT_WARNINGS_AS_ERRORS "Stop at compiler warnings" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

include(GNUInstallDirs)
include(cmake/Dependencies.cmake)
include(cmake/FolderUnits.cmake)

# Set after the dependencies, so that those built from source keep their own flags.
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
# Without contraction the compiler cannot fuse the same sum differently in two places.
add_compile_options(-Wall -Wextra -Wshadow -ffp-contract=off)
if(TURNOUT_WARNINGS_AS_ERRORS)
  add_compile_options(-Werror)
endif()
if(TURNOUT_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

add_subdirectory(src)

if(TURNOUT_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(TURNOUT_BUILD_BENCHMARKS)
  add_subdirectory(bench)
endif()
