file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS core/*.cpp ops/*.cpp backend/*.cpp)
list(FILTER kernel_sources EXCLUDE REGEX /backend/cuda/device/)
add_library(turnout_kernels STATIC ${kernel_sources})
turnout_compile_by_folder(turnout_kernels)
turnout_precompile(turnout_kernels)
target_include_directories(turnout_kernels PUBLIC . ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(turnout_kernels
  PUBLIC ${turnout_fmt}
  PRIVATE hwy::hwy turnout_numa OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
# Unoptimised, each vector operation is a call, and the sanitised tests would take hours.
set_source_files_properties(backend/cpu/simd/targets.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON
  COMPILE_OPTIONS "-fno-math-errno;$<$<CONFIG:Sanitize>:-O1>")

set(engine_folders io parallel schedule comm nn model hf data optim runtime planner settings run
  train generate report)
list(TRANSFORM engine_folders APPEND /*.cpp)
file(GLOB_RECURSE engine_sources CONFIGURE_DEPENDS ${engine_folders})
list(FILTER engine_sources EXCLUDE REGEX /comm/mpi/)
add_library(turnout_engine STATIC ${engine_sources})
turnout_compile_by_folder(turnout_engine)
turnout_precompile(turnout_engine <nlohmann/json.hpp>)
include(../cmake/Families.cmake)
turnout_list_families(turnout_engine)
include(report/PageFiles.cmake)
target_include_directories(turnout_engine SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
target_link_libraries(turnout_engine
  PUBLIC turnout_kernels nlohmann_json::nlohmann_json Threads::Threads
  PRIVATE hwy::hwy toml11::toml11)
# A step spends its time in the kernels. Optimising this further would only double the build time.
target_compile_options(turnout_engine PRIVATE $<$<CONFIG:Release>:-O1 -ftree-vectorize>)
if(NOT TURNOUT_UNITY)  # toml11's templates make this the slowest file to rebuild.
  set_source_files_properties(settings/run_file.cpp PROPERTIES COMPILE_OPTIONS -Og)
endif()
set_source_files_properties(version.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON
  COMPILE_DEFINITIONS TURNOUT_VERSION="${PROJECT_VERSION}")

if(MPI_FOUND)
  add_subdirectory(comm/mpi)
  add_dependencies(turnout_engine turnout_mpi)
endif()

file(GLOB cli_sources CONFIGURE_DEPENDS cli/*.cpp)
add_executable(turnout_cli ${cli_sources} ${CMAKE_CURRENT_SOURCE_DIR}/version.cpp)
turnout_compile_by_folder(turnout_cli)
turnout_precompile(turnout_cli <nlohmann/json.hpp>)
set_target_properties(turnout_cli PROPERTIES OUTPUT_NAME turnout INSTALL_RPATH_USE_LINK_PATH ON)
target_link_libraries(turnout_cli PRIVATE turnout_engine CLI11::CLI11)
# Nothing in the front end is hot, and CLI11 takes a minute to optimise.
target_compile_options(turnout_cli PRIVATE -O0)

if(cuda_architectures)
  add_subdirectory(backend/cuda/device)
  add_dependencies(turnout_cli turnout_cuda)
endif()

if(TURNOUT_BUILD_PYTHON)
  include(bindings/Module.cmake)
endif()
if(SKBUILD)  # A wheel holds the module and the program, and not the C++ library.
  install(TARGETS turnout_cli DESTINATION ${SKBUILD_SCRIPTS_DIR})
  if(MPI_FOUND)
    install(TARGETS turnout_mpi DESTINATION turnout)
    install(TARGETS turnout_mpi DESTINATION ${SKBUILD_DATA_DIR}/lib)
  endif()
  if(TARGET turnout_cuda)  # It is large, so the program uses the package's copy.
    install(TARGETS turnout_cuda DESTINATION turnout)
  endif()
  return()
endif()

# The library that users link. It exports only what include/turnout declares.
add_library(turnout SHARED version.cpp)
add_library(turnout::turnout ALIAS turnout)
target_link_libraries(turnout PRIVATE $<BUILD_INTERFACE:$<LINK_LIBRARY:WHOLE_ARCHIVE,turnout_engine>>)
target_link_options(turnout PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_compile_features(turnout PUBLIC cxx_std_20)
file(GLOB public_headers ${PROJECT_SOURCE_DIR}/include/turnout/*.h)
target_sources(turnout PUBLIC FILE_SET HEADERS BASE_DIRS ${PROJECT_SOURCE_DIR}/include
  FILES ${public_headers})
set_target_properties(turnout PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/turnout)
include(CMakePackageConfigHelpers)
write_basic_package_version_file(turnoutConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS turnout_cli)
foreach(module turnout_mpi turnout_cuda)
  if(TARGET ${module})
    install(TARGETS ${module} DESTINATION ${CMAKE_INSTALL_LIBDIR})
  endif()
endforeach()
install(TARGETS turnout EXPORT turnout FILE_SET HEADERS)
install(EXPORT turnout NAMESPACE turnout:: FILE turnoutConfig.cmake DESTINATION ${package_folder})
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/turnoutConfigVersion.cmake DESTINATION ${package_folder})
