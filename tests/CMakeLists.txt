file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(turnout_tests ${test_sources})
target_include_directories(turnout_tests PRIVATE .)
# The references are plain loops: unoptimised they run in seconds, and compile in far less time.
target_compile_options(turnout_tests PRIVATE -O0)
target_compile_definitions(turnout_tests PRIVATE TURNOUT_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
target_link_libraries(turnout_tests PRIVATE turnout_engine GTest::gtest_main)
turnout_compile_by_folder(turnout_tests)
add_test(NAME turnout_tests COMMAND turnout_tests --gtest_brief=1)
