# libturnout_cuda.so. It links nothing else of turnout's. cmake/Cuda.cmake has found the tools.

# The project's flags are the host compiler's, and not nvcc's.
get_directory_property(host_options COMPILE_OPTIONS)
list(FILTER host_options EXCLUDE REGEX sanitize)
set_directory_properties(PROPERTIES COMPILE_OPTIONS "" LINK_OPTIONS "")

# Code for 90a and 100a runs on those alone. That for 80 comes with PTX, which any later GPU runs.
set(all_code "")
set(portable_code "")
foreach(architecture IN LISTS cuda_architectures)
  if(architecture MATCHES "^(90|100)$")
    list(APPEND all_code ${architecture}a-real)
  else()
    string(REGEX REPLACE "^80-real$" 80 code ${architecture}-real)
    list(APPEND all_code ${code})
    list(APPEND portable_code ${code})
  endif()
endforeach()
# The tests and scripts/gpu-check run the portable kernels on every GPU.
if(TURNOUT_BUILD_TESTS AND NOT TURNOUT_CUDA_INSTANCES)
  set(portable_code ${all_code})
endif()

function(turnout_add_cuda_objects target code)
  add_library(${target} OBJECT ${ARGN})
  # clang-tidy reads the exported commands, and cannot read nvcc's.
  set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES "${code}" CUDA_STANDARD 20
    CUDA_VISIBILITY_PRESET hidden EXPORT_COMPILE_COMMANDS OFF)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  # Without NDEBUG, CUTLASS's assertions serialise wgmma.
  target_compile_definitions(${target} PRIVATE NDEBUG)
  target_compile_options(${target} PRIVATE --expt-relaxed-constexpr -Xfatbin=-compress-all)
  target_sources(turnout_cuda PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

file(GLOB host_sources CONFIGURE_DEPENDS *.cpp)
add_library(turnout_cuda MODULE ${host_sources})
list(JOIN cuda_architectures ", sm_" built_for)
cmake_path(GET CMAKE_CUDA_COMPILER PARENT_PATH toolkit)
target_compile_definitions(turnout_cuda PRIVATE TURNOUT_BUILT_FOR="sm_${built_for}"
  TURNOUT_TOOLKIT="${toolkit}/..")
target_compile_options(turnout_cuda PRIVATE ${host_options})
target_include_directories(turnout_cuda PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_include_directories(turnout_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_directories(turnout_cuda PRIVATE ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES})
target_link_libraries(turnout_cuda PRIVATE cudart_static rt Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(turnout_cuda PRIVATE -static-libstdc++ -static-libgcc LINKER:--no-undefined
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(turnout_cuda PROPERTIES SKIP_BUILD_RPATH ON LINKER_LANGUAGE CXX
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})

file(GLOB_RECURSE kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/backend/cuda/*.cu)
list(FILTER kernels EXCLUDE REGEX /backend/cuda/device/)
turnout_add_cuda_objects(turnout_cuda_kernels "${all_code}" ${kernels})
turnout_add_cuda_objects(turnout_cuda_calls "${all_code}" own_kernels.cu sort.cu)
target_compile_definitions(turnout_cuda_calls PRIVATE CCCL_DISABLE_NVTX)

set(TURNOUT_CUDA_INSTANCES "" CACHE STRING "For tests: the only rows of instances.h to build")
mark_as_advanced(TURNOUT_CUDA_INSTANCES)
set(table ${PROJECT_SOURCE_DIR}/src/backend/cuda/gemm/instances.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${table})
file(STRINGS ${table} rows REGEX "^ +{([0-9]+|kPortable), ")
set(number -1)
foreach(row IN LISTS rows)
  math(EXPR number "${number} + 1")
  string(REPLACE kPortable 80 row "${row}")
  string(REGEX MATCH "[0-9]+" architecture "${row}")
  set(code "")
  if(architecture EQUAL 80)
    set(code ${portable_code})
  elseif(architecture IN_LIST cuda_architectures)
    set(code ${architecture}a-real)
  endif()
  if(code AND (TURNOUT_CUDA_INSTANCES STREQUAL "" OR number IN_LIST TURNOUT_CUDA_INSTANCES))
    turnout_add_cuda_objects(turnout_cuda_${number} "${code}" instance.cu)
    target_include_directories(turnout_cuda_${number} SYSTEM PRIVATE ${CUTLASS_INCLUDE_DIR})
    # Direct calls reach driver_api.cpp, which notes their failures.
    target_compile_definitions(turnout_cuda_${number} PRIVATE TURNOUT_INSTANCE=${number}
      TURNOUT_ARCHITECTURE=${architecture} CUTLASS_ENABLE_DIRECT_CUDA_DRIVER_CALL)
  endif()
endforeach()
