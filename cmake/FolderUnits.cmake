# Most of a build's time goes into library headers that every file reads and instantiates again.
# A build from nothing is quickest with each folder as one unit, and a rebuild after an edit with
# each file alone. Every file must compile in both ways.

# With TURNOUT_UNITY, compiles each folder of a target as one unit, so names in unnamed namespaces
# must be unique within a folder. A back end is one unit, with its subfolders.
function(turnout_compile_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${TURNOUT_UNITY} UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source NORMALIZE OUTPUT_VARIABLE path)
    cmake_path(GET path PARENT_PATH folder)
    cmake_path(RELATIVE_PATH folder BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
    string(REGEX REPLACE "^(src/backend/(cpu|cuda))/.*" "\\1" folder ${folder})
    string(MAKE_C_IDENTIFIER ${folder} name)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${name})
  endforeach()
endfunction()

# Precompiles the standard headers that most files read, and the library headers that are given.
# None of turnout's own is among them, so a file that lacks one of those does not compile. A
# unity build goes without: it would gain nothing, and ccache could not share its objects.
function(turnout_precompile target)
  if(TURNOUT_UNITY)
    return()
  endif()
  target_precompile_headers(${target} PRIVATE <algorithm> <array> <chrono> <cmath> <filesystem>
    <functional> <map> <memory> <mutex> <numeric> <optional> <ranges> <set> <span> <string>
    <thread> <vector> <fmt/format.h> <fmt/ranges.h> ${ARGN})
endfunction()

# The wheel carries its own copy of fmt. A unity build with the Python module does the same, so that
# the two compile the same objects, and ccache hands them from one build folder to the other.
set(turnout_fmt fmt::fmt)
if(SKBUILD OR (TURNOUT_UNITY AND TURNOUT_BUILD_PYTHON))
  set(turnout_fmt fmt::fmt-header-only)
  find_program(ccache ccache NO_CACHE)
  if(ccache AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
    set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} ${ccache})
  endif()
endif()
