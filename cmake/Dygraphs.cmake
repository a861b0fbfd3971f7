# Finds dygraphs, the JavaScript library that draws the report's charts, and sets DYGRAPHS_DIR and
# DYGRAPHS_LICENSE. It is taken from the system if it is there and new enough. Else Debian's package
# is fetched: it holds the built script, suits any system, and is only unpacked in the build folder.

function(turnout_check_dygraphs result folder)
  file(READ ${folder}/dygraph.min.js banner LIMIT 200)
  if(NOT banner MATCHES "/v([0-9.]+)/" OR CMAKE_MATCH_1 VERSION_LESS 2.2.1)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

function(turnout_fetch_dygraphs destination)
  set(package pool/main/d/dygraphs/libjs-dygraphs_2.2.1-1_all.deb)
  set(sha256 64ba6b442cac22374f01412bc6b0b6116dcf32bc251ed6c1dc7c5134c9ec2a00)
  set(download ${destination}/package.deb)
  # A package moves to the second host when its release of Debian is retired.
  foreach(url http://deb.debian.org/debian/${package} http://archive.debian.org/debian/${package})
    message(STATUS "dygraphs 2.2.1 or later is not installed; fetching ${url}")
    file(DOWNLOAD ${url} ${download} STATUS status INACTIVITY_TIMEOUT 30)
    file(SHA256 ${download} found)
    if(found STREQUAL sha256)
      file(ARCHIVE_EXTRACT INPUT ${download} DESTINATION ${destination})
      file(ARCHIVE_EXTRACT INPUT ${destination}/data.tar.xz DESTINATION ${destination}
        PATTERNS */dygraph.min.js */dygraph.min.css */copyright)
      return()
    endif()
    list(POP_FRONT status code)
    if(code EQUAL 0)
      set(status "its SHA-256 is not the expected one")
    endif()
  endforeach()
  message(FATAL_ERROR "turnout needs dygraphs 2.2.1 or later, and could not download it "
    "(${status}). Install it (on Debian or Ubuntu: apt install libjs-dygraphs), or set "
    "DYGRAPHS_DIR to a folder with dygraph.min.js, dygraph.min.css and LICENSE.txt from "
    "https://dygraphs.com.")
endfunction()

find_path(DYGRAPHS_DIR dygraph.min.js PATHS /usr/share/javascript/dygraphs
  VALIDATOR turnout_check_dygraphs DOC "The folder of dygraph.min.js and dygraph.min.css")
if(NOT DYGRAPHS_DIR)
  set(unpacked ${CMAKE_BINARY_DIR}/downloads/dygraphs)
  set(DYGRAPHS_DIR ${unpacked}/usr/share/javascript/dygraphs)
  if(NOT EXISTS ${DYGRAPHS_DIR}/dygraph.min.js)
    turnout_fetch_dygraphs(${unpacked})
  endif()
endif()
# The licence is beside the script, or above it as in npm's package, or where Debian keeps it.
find_file(DYGRAPHS_LICENSE NAMES LICENSE.txt copyright REQUIRED NO_DEFAULT_PATH
  NO_CMAKE_FIND_ROOT_PATH
  PATHS ${DYGRAPHS_DIR} ${DYGRAPHS_DIR}/.. ${DYGRAPHS_DIR}/../../doc/libjs-dygraphs)
