# The MLX back end is a module that the program loads at run time, and is built only where Apple's package is installed.
set(FERRULE_MLX_ROOT "" CACHE PATH "The folder mlx of the package mlx-metal or mlx-cpu; empty leaves MLX out")
# Even patch releases change the C++ interface.
set(wanted_version 0.32.5)

set(left_out "")
set(library ${FERRULE_MLX_ROOT}/lib/libmlx${CMAKE_SHARED_LIBRARY_SUFFIX})
if(NOT FERRULE_MLX_ROOT)
  set(left_out "FERRULE_MLX_ROOT was empty")
elseif(NOT EXISTS ${FERRULE_MLX_ROOT}/include/mlx/version.h OR NOT EXISTS ${library})
  set(left_out "FERRULE_MLX_ROOT did not hold MLX's headers and library")
else()
  file(STRINGS ${FERRULE_MLX_ROOT}/include/mlx/version.h version REGEX "define MLX_VERSION_(MAJOR|MINOR|PATCH) ")
  list(TRANSFORM version REPLACE ".* " "")
  list(JOIN version . version)
  if(NOT version STREQUAL wanted_version)
    set(left_out "FERRULE_MLX_ROOT held MLX ${version}, and not ${wanted_version}")
  endif()
endif()
# The program gives the reason whenever the device is asked for.
file(CONFIGURE OUTPUT left_out/mlx_left_out.h @ONLY CONTENT "#define FERRULE_MLX_LEFT_OUT R\"why(@left_out@)why\"\n")
set_property(SOURCE ../open_device.cpp TARGET_DIRECTORY ferrule_backend
             APPEND PROPERTY INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR}/left_out)
if(left_out)
  message(STATUS "Building without MLX, since ${left_out}")
  file(REMOVE ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/libferrule_mlx.so)
  return()
endif()

# Metal compiles our kernels at run time, from these strings.
file(READ store.metal store)
file(READ delta_step.metal delta_step)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS store.metal delta_step.metal)
file(CONFIGURE OUTPUT generated/metal_sources.h @ONLY CONTENT [[
#pragma once
inline constexpr const char* kStoreSource = R"metal(@store@)metal";
inline constexpr const char* kDeltaStepSource = R"metal(@delta_step@)metal";
]])
# As C++, their attributes mean nothing.
set_source_files_properties(store.cpp delta_step.cpp PROPERTIES COMPILE_OPTIONS -Wno-attributes)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
if(NOT APPLE)
  list(FILTER sources EXCLUDE REGEX "/metal_launch.cpp$")
endif()
# The module does not link the backend layer, which loads it.
add_library(ferrule_mlx MODULE ${sources})
set_target_properties(ferrule_mlx PROPERTIES SUFFIX .so BUILD_RPATH ${FERRULE_MLX_ROOT}/lib)
target_include_directories(ferrule_mlx PRIVATE ${PROJECT_BINARY_DIR}/layers/backend ${CMAKE_CURRENT_BINARY_DIR}/generated)
target_include_directories(ferrule_mlx SYSTEM PRIVATE ${FERRULE_MLX_ROOT}/include)
# The layout of MLX's classes depends on NDEBUG, and the package was built with it. The code only builds graphs, so
# optimizing it further would cost compile time for nothing.
target_compile_definitions(ferrule_mlx PRIVATE NDEBUG)
target_compile_options(ferrule_mlx PRIVATE -O1)
target_link_libraries(ferrule_mlx PRIVATE ferrule_core ${library})
if(APPLE)
  target_include_directories(ferrule_mlx SYSTEM PRIVATE ${FERRULE_MLX_ROOT}/include/metal_cpp)
  target_link_libraries(ferrule_mlx PRIVATE -lobjc)
else()
  target_link_options(ferrule_mlx PRIVATE LINKER:--no-undefined)
endif()

if(TARGET backend_tests)
  file(GLOB test_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/tests/mlx/*.cpp)
  target_sources(backend_tests PRIVATE ${test_sources})
  add_dependencies(backend_tests ferrule_mlx)
endif()
