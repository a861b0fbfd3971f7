file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(turnout_tests ${test_sources})
target_include_directories(turnout_tests PRIVATE .)
target_compile_definitions(turnout_tests PRIVATE
  TURNOUT_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
# The references are plain loops: -O1 runs them fast enough, and compiles in half the time.
target_compile_options(turnout_tests PRIVATE $<$<CONFIG:Release>:-O1>)
target_link_libraries(turnout_tests PRIVATE turnout_engine GTest::gtest_main)
target_precompile_headers(turnout_tests PRIVATE <gtest/gtest.h> <fmt/format.h>)
add_test(NAME turnout_tests COMMAND turnout_tests --gtest_brief=1)
