# What `make test-cuda` adds to a build of libturnout_cuda.so. None of it needs a GPU.
set(device ${PROJECT_SOURCE_DIR}/src/backend/cuda/device)

# ptxas's report of each object is kept beside it, and the PTX is left legible.
target_compile_options(turnout_cuda_kernels PRIVATE -Xptxas=-v --no-compress)
set_property(TARGET turnout_cuda_kernels PROPERTY CUDA_COMPILER_LAUNCHER
  ${CMAKE_CURRENT_SOURCE_DIR}/keep-report ${CMAKE_CUDA_COMPILER_LAUNCHER})
file(GENERATE OUTPUT ${PROJECT_BINARY_DIR}/kernel_objects.txt
  CONTENT "$<JOIN:$<TARGET_OBJECTS:turnout_cuda_kernels>,\n>")

add_executable(print_versions print_versions.cpp)
target_include_directories(print_versions PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(print_versions PRIVATE ${CMAKE_DL_LIBS})

# It loads the library, and has its own copy of the calls to cuBLASLt and NCCL, around mocks.
add_executable(turnout_cuda_tests dense_test.cpp driver_test.cpp mocks.cpp ${device}/dense.cpp
  ${device}/driver_api.cpp ${device}/failure.cpp ${device}/peers.cpp ${device}/shared_library.cpp)
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
if(NCCL_INCLUDE_DIR)
  target_sources(turnout_cuda_tests PRIVATE peers_test.cpp)
  target_include_directories(turnout_cuda_tests SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
else()
  message(WARNING "There is no nccl.h, so the calls to NCCL are not tested.")
endif()
turnout_compile_by_folder(turnout_cuda_tests)
list(JOIN TURNOUT_CUDA_INSTANCES , built_instances)
target_compile_definitions(turnout_cuda_tests PRIVATE TURNOUT_BUILT_INSTANCES=${built_instances}
  TURNOUT_LIBRARY="$<TARGET_FILE:turnout_cuda>" $<TARGET_PROPERTY:turnout_cuda,COMPILE_DEFINITIONS>)
target_compile_options(turnout_cuda_tests PRIVATE -O0)
target_include_directories(turnout_cuda_tests PRIVATE .. ${PROJECT_SOURCE_DIR}/src
  ${PROJECT_SOURCE_DIR}/include)
target_include_directories(turnout_cuda_tests SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_directories(turnout_cuda_tests PRIVATE ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES})
target_link_libraries(turnout_cuda_tests PRIVATE GTest::gtest_main cudart_static rt ${CMAKE_DL_LIBS})
foreach(mocked dlsym cudaGetDevice cudaSetDevice cudaEventCreateWithFlags cudaEventRecord
    cudaEventQuery cudaEventDestroy)
  target_link_options(turnout_cuda_tests PRIVATE LINKER:--wrap=${mocked})
endforeach()
add_dependencies(turnout_cuda_tests turnout_cuda print_versions)
