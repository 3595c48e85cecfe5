ferrule_layer(api USES jobs)
target_include_directories(ferrule_api PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(ferrule_api PUBLIC FERRULE_BUILDING PRIVATE FERRULE_VERSION="${PROJECT_VERSION}")

# libferrule shows only the public names, so the libraries inside it cannot clash with a program's own.
file(CONFIGURE OUTPUT library.cpp CONTENT "")
add_library(ferrule_library SHARED ${CMAKE_CURRENT_BINARY_DIR}/library.cpp)
add_library(ferrule::ferrule ALIAS ferrule_library)
set_target_properties(ferrule_library PROPERTIES OUTPUT_NAME ferrule)
target_include_directories(ferrule_library INTERFACE ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(ferrule_library PRIVATE "$<LINK_LIBRARY:WHOLE_ARCHIVE,ferrule_api>")
if(APPLE)
  set(kinds N NK TVN) # functions, const members and virtual tables
  if(NOT CMAKE_SYSTEM_PROCESSOR STREQUAL arm64) # where types are compared by name, and their type_info stays hidden
    list(APPEND kinds TIN TSN)
  endif()
  foreach(kind IN LISTS kinds)
    target_link_options(ferrule_library PRIVATE "LINKER:-exported_symbol,__Z${kind}7ferrule2v1*")
  endforeach()
else()
  target_link_options(ferrule_library PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
endif()

# The fault campaign steps in between the layers and the system, by the linker's help.
if(TARGET api_tests AND NOT APPLE)
  target_sources(api_tests PRIVATE ${PROJECT_SOURCE_DIR}/tests/api/faults/injection.cpp
                                   ${PROJECT_SOURCE_DIR}/tests/api/faults/campaign_test.cpp)
  foreach(symbol _ZN7ferrule15open_cpu_deviceEi write fsync _ZNSt10filesystem6renameERKNS_7__cxx114pathES3_)
    target_link_options(api_tests PRIVATE LINKER:--wrap=${symbol})
  endforeach()
endif()
