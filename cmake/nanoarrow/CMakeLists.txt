# Builds nanoarrow's reader of Arrow files from the source in NANOARROW_SOURCE. ./run does this once, and installs it
# beside the other libraries. The source distribution lacks files that its own CMake build needs.
cmake_minimum_required(VERSION 3.28)
project(nanoarrow LANGUAGES C)

set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(own ${NANOARROW_SOURCE}/subprojects/arrow-nanoarrow/src/nanoarrow)
file(GLOB flatcc ${NANOARROW_SOURCE}/subprojects/flatcc-*)

file(STRINGS ${NANOARROW_SOURCE}/PKG-INFO version REGEX "^Version: " LIMIT_COUNT 1)
string(REGEX MATCH "([0-9]+)\\.([0-9]+)\\.([0-9]+)" NANOARROW_VERSION ${version})
set(NANOARROW_VERSION_MAJOR ${CMAKE_MATCH_1})
set(NANOARROW_VERSION_MINOR ${CMAKE_MATCH_2})
set(NANOARROW_VERSION_PATCH ${CMAKE_MATCH_3})
configure_file(${own}/nanoarrow_config.h.in nanoarrow/nanoarrow_config.h)

file(GLOB sources ${own}/common/*.c ${own}/ipc/*.c)
foreach(part builder emitter refmap verifier)
  list(APPEND sources ${flatcc}/src/runtime/${part}.c)
endforeach()
add_library(nanoarrow_ipc STATIC ${sources})
target_include_directories(nanoarrow_ipc PRIVATE ${own}/.. ${PROJECT_BINARY_DIR} ${flatcc}/include
                                                 ${CMAKE_INSTALL_PREFIX}/include)
target_compile_options(nanoarrow_ipc PRIVATE -O2 -w)
target_compile_definitions(nanoarrow_ipc PRIVATE NDEBUG NANOARROW_IPC_WITH_LZ4 NANOARROW_IPC_WITH_ZSTD)

install(TARGETS nanoarrow_ipc DESTINATION lib)
install(DIRECTORY ${own} ${PROJECT_BINARY_DIR}/nanoarrow DESTINATION include FILES_MATCHING PATTERN *.h PATTERN *.hpp)
