add_compile_definitions(TURNOUT_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")

add_subdirectory(emulator)
if(TURNOUT_CUDA_INSTANCES)
  add_subdirectory(cuda_build)
endif()

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *.cpp)
list(FILTER test_sources EXCLUDE REGEX "/tests/(fuzz/fuzzer.cpp$|emulator/|cuda_build/)")
add_executable(turnout_tests ${test_sources})
target_include_directories(turnout_tests PRIVATE .)
# The references are plain loops: unoptimised they run in seconds, and compile in far less time.
target_compile_options(turnout_tests PRIVATE -O0)
target_link_libraries(turnout_tests PRIVATE turnout_engine turnout_emulator turnout_numa
  GTest::gtest_main)
turnout_compile_by_folder(turnout_tests)
turnout_precompile(turnout_tests <gtest/gtest.h> <nlohmann/json.hpp>)
add_test(NAME turnout_tests COMMAND turnout_tests --gtest_brief=1)

# The operations' tests alone, for a quick loop on a kernel.
file(GLOB kernel_test_sources CONFIGURE_DEPENDS ops/*.cpp backend/*.cpp)
add_executable(turnout_kernel_tests EXCLUDE_FROM_ALL ${kernel_test_sources} support/kernel_test.cpp
  support/reference.cpp)
target_include_directories(turnout_kernel_tests PRIVATE .)
target_compile_options(turnout_kernel_tests PRIVATE -O0)
target_link_libraries(turnout_kernel_tests PRIVATE turnout_kernels turnout_emulator GTest::gtest_main)
# clang-tidy already reads these files as part of turnout_tests.
set_target_properties(turnout_kernel_tests PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

# Every build compiles libFuzzer's entry points, so that they do not rot. Only clang links them.
add_library(turnout_fuzzer_entry OBJECT fuzz/fuzzer.cpp)
target_include_directories(turnout_fuzzer_entry PUBLIC .)
target_link_libraries(turnout_fuzzer_entry PUBLIC turnout_engine)
if(CMAKE_BUILD_TYPE STREQUAL "Fuzz")
  add_executable(turnout_fuzzer fuzz/harnesses.cpp fuzz/mutation.cpp)
  target_link_libraries(turnout_fuzzer PRIVATE turnout_fuzzer_entry)
  target_link_options(turnout_fuzzer PRIVATE -fsanitize=fuzzer)
  target_compile_options(turnout_engine PRIVATE -fsanitize=fuzzer-no-link)
  # The fuzzer only plans, so no kernel computes.
  target_compile_options(turnout_kernels PRIVATE -O0 -DHWY_COMPILE_ONLY_STATIC)
endif()

# The progress thread and its tests alone, which build in a fraction of the time.
if(TURNOUT_SANITIZE STREQUAL "thread")
  file(GLOB comm_sources CONFIGURE_DEPENDS ../src/core/*.cpp ../src/ops/backend.cpp
    ../src/comm/*.cpp comm/*.cpp)
  add_executable(turnout_comm_tests ${comm_sources} support/thread_ranks.cpp)
  target_include_directories(turnout_comm_tests PRIVATE . ../src ../include)
  target_link_libraries(turnout_comm_tests PRIVATE fmt::fmt turnout_numa OpenMP::OpenMP_CXX
    GTest::gtest_main ${CMAKE_DL_LIBS})
  turnout_compile_by_folder(turnout_comm_tests)
endif()
