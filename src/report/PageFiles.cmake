# Writes report/page_files.h, which holds the report's HTML, style and scripts as strings, so that
# the program needs no files beside it.

function(turnout_embed name file)
  file(READ ${file} text)
  # A browser's developer tools would ask for the source map, which the page does not have.
  string(REGEX REPLACE "/[/*]# sourceMappingURL=[^\n]*" "" text "${text}")
  set(page_files "${page_files}constexpr char ${name}[] = R\"embedded(${text})embedded\";\n"
    PARENT_SCOPE)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
endfunction()

set(page_files "")
turnout_embed(kHtml ${CMAKE_CURRENT_LIST_DIR}/page.html)
turnout_embed(kStyle ${CMAKE_CURRENT_LIST_DIR}/page.css)
turnout_embed(kScript ${CMAKE_CURRENT_LIST_DIR}/page.js)
turnout_embed(kDygraphsStyle ${DYGRAPHS_DIR}/dygraph.min.css)
turnout_embed(kDygraphsScript ${DYGRAPHS_DIR}/dygraph.min.js)
turnout_embed(kDygraphsLicense ${DYGRAPHS_LICENSE})
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/report/page_files.h @ONLY
  CONTENT "#pragma once\nnamespace turnout::page_files {\n@page_files@}\n")
set_source_files_properties(${CMAKE_CURRENT_LIST_DIR}/report_page.cpp PROPERTIES
  INCLUDE_DIRECTORIES ${PROJECT_BINARY_DIR}/generated)
