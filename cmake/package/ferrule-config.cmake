# find_package(ferrule) gives the target ferrule::ferrule.
if(TARGET ferrule::ferrule)
  return()
endif()
get_filename_component(ferrule_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
add_library(ferrule::ferrule SHARED IMPORTED)
set_target_properties(ferrule::ferrule PROPERTIES
  IMPORTED_LOCATION "${ferrule_prefix}/lib/ferrule/lib/libferrule${CMAKE_SHARED_LIBRARY_SUFFIX}"
  INTERFACE_INCLUDE_DIRECTORIES "${ferrule_prefix}/include"
  INTERFACE_COMPILE_FEATURES cxx_std_20)
if(NOT APPLE)
  # Its C++ library comes with it, since the program's compiler may have an older one. On macOS each loads its own.
  set_target_properties(ferrule::ferrule PROPERTIES
    INTERFACE_LINK_LIBRARIES "${ferrule_prefix}/lib/ferrule/lib/libstdc++.so.6")
endif()
unset(ferrule_prefix)
