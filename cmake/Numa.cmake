# Defines turnout_numa: libnuma from the system, or else built from its source.
find_path(NUMA_INCLUDE_DIR numaif.h NO_CACHE)
find_library(NUMA_LIBRARY numa NO_CACHE)
if(NUMA_INCLUDE_DIR AND NUMA_LIBRARY)
  add_library(turnout_numa UNKNOWN IMPORTED GLOBAL)
  set_target_properties(turnout_numa PROPERTIES IMPORTED_LOCATION ${NUMA_LIBRARY}
    INTERFACE_INCLUDE_DIRECTORIES ${NUMA_INCLUDE_DIR})
  return()
endif()

turnout_fetch(numa libnuma libnuma-dev numactl/numactl/releases/download/v2.0.18/numactl-2.0.18
  b4fc0956317680579992d7815bc43d0538960dc73aa1dd8ca7e3806e30bc1274)
FetchContent_GetProperties(numa SOURCE_DIR numa_source)
enable_language(C)
set(numa_files affinity.c libnuma.c rtnetlink.c syscall.c sysfs.c)
list(TRANSFORM numa_files PREPEND ${numa_source}/)
add_library(turnout_numa STATIC ${numa_files})
# This stands in for libnuma's configure script. A static library can have no symbol versions, so
# their attribute becomes one that does nothing.
set(numa_config ${PROJECT_BINARY_DIR}/numa)
file(CONFIGURE OUTPUT ${numa_config}/config.h
  CONTENT "#define HAVE_ATTRIBUTE_SYMVER 1\n#define symver(name) unused\n")
target_include_directories(turnout_numa PRIVATE ${numa_config})
target_include_directories(turnout_numa SYSTEM INTERFACE ${numa_source})
target_compile_options(turnout_numa PRIVATE -w)
