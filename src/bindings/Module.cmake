file(GLOB binding_sources CONFIGURE_DEPENDS bindings/*.cpp)
nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS ${binding_sources}
  ${CMAKE_CURRENT_SOURCE_DIR}/version.cpp)
turnout_compile_by_folder(_core)
target_link_libraries(_core PRIVATE turnout_engine)
if(TARGET turnout_cuda)
  add_dependencies(_core turnout_cuda)
endif()
# Our copies of libraries must not mix with those of other modules in the process.
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
# nanobind's own sources are not held to our warnings.
get_target_property(nanobind_library _core LINK_LIBRARIES)
list(FILTER nanobind_library INCLUDE REGEX "^nanobind")
target_compile_options(${nanobind_library} PRIVATE -w)

if(SKBUILD)
  # The compiler's C++ library may be newer than that of the system where the wheel is used.
  foreach(target _core turnout_cli)
    target_link_options(${target} PRIVATE -static-libstdc++ -static-libgcc)
  endforeach()
  set_target_properties(_core PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS _core DESTINATION turnout)
else()
  # Beside the package's sources, which are then importable from the clone.
  set_target_properties(_core PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/python/turnout)
  foreach(module turnout_mpi turnout_cuda)
    if(TARGET ${module})
      file(CREATE_LINK ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/lib${module}.so
        ${PROJECT_SOURCE_DIR}/python/turnout/lib${module}.so SYMBOLIC)
    endif()
  endforeach()
endif()
