find_package(dnnl CONFIG REQUIRED)

add_executable(grouped_gemm_bench grouped_gemm.cpp onednn.cpp)
target_link_libraries(grouped_gemm_bench PRIVATE turnout_kernels DNNL::dnnl OpenMP::OpenMP_CXX
  CLI11::CLI11)
# The driver is not timed, and CLI11 takes long to optimise.
set_source_files_properties(grouped_gemm.cpp PROPERTIES COMPILE_OPTIONS -O0)

add_executable(parallel_regions parallel_regions.cpp)
target_link_libraries(parallel_regions PRIVATE turnout_engine)
target_compile_options(parallel_regions PRIVATE -O1)
