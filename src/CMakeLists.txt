file(GLOB_RECURSE engine_sources CONFIGURE_DEPENDS
  core/*.cpp kernels/*.cpp plan/*.cpp io/*.cpp moe/*.cpp model/*.cpp train/*.cpp)

# Everything, with its internal headers. It is never installed.
add_library(turnout_engine STATIC ${engine_sources})
target_include_directories(turnout_engine PUBLIC . ${PROJECT_SOURCE_DIR}/include)
target_include_directories(turnout_engine SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
set_source_files_properties(version.cpp PROPERTIES
  COMPILE_DEFINITIONS TURNOUT_VERSION="${PROJECT_VERSION}")
target_link_libraries(turnout_engine
  PUBLIC fmt::fmt nlohmann_json::nlohmann_json
  PRIVATE hwy::hwy OpenMP::OpenMP_CXX tomlplusplus::tomlplusplus)
# Only the kernels, the random numbers and the conversion of tensors are hot. Optimising the rest
# would double the time of a build.
set(cold_sources ${engine_sources})
list(FILTER cold_sources INCLUDE REGEX "/src/(io|model|train)/[a-z_]+\\.cpp$")
list(FILTER cold_sources EXCLUDE REGEX "/(safetensors|checksum|token_file)\\.cpp$")
set_source_files_properties(${cold_sources} PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O1>)
# Unoptimised, each vector operation is a call, and the sanitised tests would take hours.
set_source_files_properties(kernels/cpu/simd/targets.cpp PROPERTIES
  COMPILE_OPTIONS "-fno-math-errno;$<$<CONFIG:Sanitize>:-O1>")

# The library that users link. It exports only what include/turnout declares.
add_library(turnout SHARED version.cpp)
add_library(turnout::turnout ALIAS turnout)
target_link_libraries(turnout PRIVATE $<BUILD_INTERFACE:$<LINK_LIBRARY:WHOLE_ARCHIVE,turnout_engine>>)
target_compile_features(turnout PUBLIC cxx_std_20)
file(GLOB public_headers ${PROJECT_SOURCE_DIR}/include/turnout/*.h)
target_sources(turnout PUBLIC FILE_SET HEADERS BASE_DIRS ${PROJECT_SOURCE_DIR}/include
  FILES ${public_headers})
set_target_properties(turnout PROPERTIES VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

file(GLOB cli_sources CONFIGURE_DEPENDS cli/*.cpp)
add_executable(turnout_cli ${cli_sources} version.cpp)
set_target_properties(turnout_cli PROPERTIES OUTPUT_NAME turnout)
target_link_libraries(turnout_cli PRIVATE turnout_engine CLI11::CLI11)
# Nothing in the front end is hot, and CLI11 takes a minute to optimise.
target_compile_options(turnout_cli PRIVATE -O0)

set_target_properties(turnout turnout_cli PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/turnout)
include(CMakePackageConfigHelpers)
write_basic_package_version_file(turnoutConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS turnout_cli)
install(TARGETS turnout EXPORT turnout FILE_SET HEADERS)
install(EXPORT turnout NAMESPACE turnout:: FILE turnoutConfig.cmake DESTINATION ${package_folder})
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/turnoutConfigVersion.cmake DESTINATION ${package_folder})
