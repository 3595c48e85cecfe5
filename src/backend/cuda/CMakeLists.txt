# The CUDA back end is a module that the program loads at run time, and is built only where a toolkit works.
set(FERRULE_CUDA_ARCHITECTURES "90a-real;80-virtual" CACHE STRING
    "GPUs to compile for, as in CMAKE_CUDA_ARCHITECTURES; empty leaves CUDA out")
set(FERRULE_CUDA_HOST_COMPILER "" CACHE FILEPATH "For nvcc, if it does not accept the C++ compiler")
find_program(FERRULE_NVCC nvcc PATHS /usr/local/cuda/bin)
include(${PROJECT_SOURCE_DIR}/cmake/cuda_toolkit.cmake)

set(left_out "")
set(host ${FERRULE_CUDA_CHECKED_HOST})
if(NOT FERRULE_CUDA_ARCHITECTURES)
  set(left_out "FERRULE_CUDA_ARCHITECTURES was empty")
elseif(NOT FERRULE_NVCC)
  set(left_out "no CUDA toolkit was found when it was built")
elseif(NOT host OR NOT EXISTS ${FERRULE_NVCC})
  ferrule_check_cuda(${FERRULE_NVCC} ${CMAKE_CURRENT_BINARY_DIR}/check host left_out
                     ${CMAKE_CXX_COMPILER} ${FERRULE_CUDA_HOST_COMPILER})
  set(FERRULE_CUDA_CHECKED_HOST "${host}" CACHE INTERNAL "")
  if(left_out)
    message(WARNING "Building for the CPU only, since ${left_out}\nOnce that is mended, delete ${PROJECT_BINARY_DIR}.")
  endif()
endif()
# The program gives the reason whenever a GPU is asked for.
file(CONFIGURE OUTPUT left_out/cuda_left_out.h @ONLY CONTENT "#define FERRULE_CUDA_LEFT_OUT R\"why(@left_out@)why\"\n")
set_source_files_properties(../open_device.cpp TARGET_DIRECTORY ferrule_backend
                            PROPERTIES INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR}/left_out)
if(left_out)
  message(STATUS "Building without CUDA")
  file(REMOVE ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/libferrule_cuda.so)
  return()
endif()

set(CMAKE_CUDA_COMPILER ${FERRULE_NVCC})
set(CMAKE_CUDA_HOST_COMPILER ${host})
set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
set(CMAKE_CUDA_ARCHITECTURES ${FERRULE_CUDA_ARCHITECTURES})
enable_language(CUDA)
# The C++ compiler links the module, and must not see the system libraries of another host compiler.
set(CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES ${CMAKE_CUDA_HOST_IMPLICIT_LINK_DIRECTORIES})
# Left to itself, CMake may take these from another toolkit that LIBRARY_PATH names.
set(own_folders ${CMAKE_CUDA_HOST_IMPLICIT_LINK_DIRECTORIES})
list(FILTER own_folders EXCLUDE REGEX "/stubs$")
foreach(name cudart cudart_static cublasLt)
  find_library(CUDA_${name}_LIBRARY ${name} PATHS ${own_folders} NO_DEFAULT_PATH)
endforeach()
find_package(CUDAToolkit 12.8 REQUIRED)
set(CMAKE_CUDA_FLAGS_RELEASE "-O2 -DNDEBUG")

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp *.cu)
list(FILTER sources EXCLUDE REGEX "/(hopper|nccl)/[^/]*$")
file(GLOB hopper_sources CONFIGURE_DEPENDS hopper/*.cpp hopper/*.cu)
# The module does not link the backend layer, which loads it, but shares one of its objects.
add_library(ferrule_cuda MODULE ${sources} "$<FILTER:$<TARGET_OBJECTS:ferrule_backend>,INCLUDE,/outputs.cpp>")
add_library(ferrule_cuda_hopper OBJECT ${hopper_sources})
set_target_properties(ferrule_cuda_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
foreach(target ferrule_cuda ferrule_cuda_hopper)
  set_target_properties(${target} PROPERTIES
    CUDA_STANDARD 20
    CUDA_RUNTIME_LIBRARY Static
    CUDA_VISIBILITY_PRESET hidden
    CXX_VISIBILITY_PRESET hidden)
  target_include_directories(${target} PRIVATE ${PROJECT_BINARY_DIR}/layers/backend)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>")
  target_link_libraries(${target} PRIVATE ferrule_core CUDA::cudart_static)
endforeach()
target_link_libraries(ferrule_cuda PRIVATE ferrule_cuda_hopper CUDA::cublasLt)
target_link_options(ferrule_cuda PRIVATE LINKER:--no-undefined)
add_subdirectory(nccl)

if(TARGET backend_tests)
  file(GLOB test_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/tests/cuda/*.cpp)
  target_sources(backend_tests PRIVATE ${test_sources})
  add_dependencies(backend_tests ferrule_cuda)
endif()
