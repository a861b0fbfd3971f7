# Compiles each folder of a target as one unit. Most of the time of a build, and of clang-tidy, goes
# into library templates that every file instantiates again; this cuts it to about a third.
# So names in unnamed namespaces must be unique within a folder. A back end is one unit, with its
# subfolders.
function(turnout_compile_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME name)
    if(folder MATCHES "/src/backend/(cpu|cuda)/")
      set(name ${CMAKE_MATCH_1})
    endif()
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP "${name}")
  endforeach()
endfunction()
