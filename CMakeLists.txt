cmake_minimum_required(VERSION 3.28)
set(CMAKE_OSX_DEPLOYMENT_TARGET 14.0 CACHE STRING "The oldest macOS that the build runs on")
project(ferrule VERSION 0.1.0 LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-ffp-contract=off>")
if(APPLE)
  # With modules, the math.h of macOS 26 includes a part of float.h, and libc++ 22's include guard then hides the rest.
  add_compile_options(-fno-cxx-modules)
  # On Apple silicon a hidden type differs from binary to binary, so the program would not catch a module's errors.
  add_compile_options(-fvisibility=default)
endif()

option(FERRULE_TESTS "Build the tests" ON)
include(cmake/layers.cmake)

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
if(FERRULE_TESTS)
  find_package(GTest REQUIRED)
  find_package(rapidcheck REQUIRED)
  enable_testing()
endif()

# A layer may use only those before it.
set(FERRULE_LAYERS
    core settings backend check ranks ops text checkpoint hub data nn models cache placement convert generate train plan
    jobs workers server cli api)
foreach(layer IN LISTS FERRULE_LAYERS)
  add_subdirectory(src/${layer})
endforeach()
add_subdirectory(python)

# For scripts/package.py.
include(CMakePackageConfigHelpers)
configure_file(cmake/package/ferrule-config.cmake cmake-package/ferrule-config.cmake COPYONLY)
write_basic_package_version_file(cmake-package/ferrule-config-version.cmake COMPATIBILITY AnyNewerVersion)

if(FERRULE_TESTS)
  add_subdirectory(examples/library)
  add_subdirectory(tests/fuzz)
endif()
