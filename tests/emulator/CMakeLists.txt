# libturnout_emulator.so: the kernels' own source, on a driver with no GPU behind it.
file(GLOB_RECURSE kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/backend/cuda/*.cu)
list(FILTER kernels EXCLUDE REGEX /device/)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
file(GLOB sources CONFIGURE_DEPENDS *.cpp)

# A sanitizer would not follow the fibers' stacks, and unoptimised kernels would take hours.
get_directory_property(options COMPILE_OPTIONS)
list(FILTER options EXCLUDE REGEX sanitize)
set_directory_properties(PROPERTIES COMPILE_OPTIONS "${options}" LINK_OPTIONS "")

add_library(turnout_emulator SHARED ${sources} ${kernels})
target_include_directories(turnout_emulator PRIVATE .. ${PROJECT_SOURCE_DIR}/src)
# Kernels read the same bytes as several types, which nvcc allows.
target_compile_options(turnout_emulator PRIVATE -O2 -ftree-vectorize -fno-strict-aliasing
  -fno-semantic-interposition -fno-math-errno)
target_link_options(turnout_emulator PRIVATE LINKER:-Bsymbolic LINKER:--no-undefined)
target_link_libraries(turnout_emulator PRIVATE Threads::Threads rt)
set_target_properties(turnout_emulator PROPERTIES CXX_VISIBILITY_PRESET default
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
if(TURNOUT_BUILD_PYTHON)
  file(CREATE_LINK ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/libturnout_emulator.so
    ${PROJECT_SOURCE_DIR}/python/turnout/libturnout_emulator.so SYMBOLIC)
endif()
