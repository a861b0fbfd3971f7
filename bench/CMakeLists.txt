find_package(dnnl CONFIG REQUIRED)

add_executable(grouped_gemm_bench grouped_gemm.cpp ceiling.cpp onednn.cpp)
target_link_libraries(grouped_gemm_bench PRIVATE turnout_engine DNNL::dnnl OpenMP::OpenMP_CXX
  CLI11::CLI11)
