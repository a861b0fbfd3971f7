# Each src/hf/families/NAME.cpp defines `Family families::NAME()`. Listing them here means that a
# new family needs no edit of any other file.
function(turnout_list_families target)
  file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/hf/families/*.cpp)
  list(TRANSFORM sources REPLACE ".*/(.*)\\.cpp" "TURNOUT_FAMILY(\\1)\n")
  string(CONCAT listing ${sources})
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/families)
  file(CONFIGURE OUTPUT ${folder}/families.inc CONTENT "${listing}")
  target_include_directories(${target} PUBLIC ${folder})
endfunction()
