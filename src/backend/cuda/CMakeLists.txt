# The CUDA back end is a module that the program loads at run time, and is built only where a toolkit is found.
set(FERRULE_CUDA_ARCHITECTURES "90a-real;80-virtual" CACHE STRING
    "GPUs to compile for, as in CMAKE_CUDA_ARCHITECTURES; empty leaves CUDA out")
find_program(FERRULE_NVCC nvcc PATHS /usr/local/cuda/bin)
if(NOT FERRULE_NVCC OR NOT FERRULE_CUDA_ARCHITECTURES)
  message(STATUS "Building without CUDA")
  return()
endif()

set(CMAKE_CUDA_COMPILER ${FERRULE_NVCC})
set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
set(CMAKE_CUDA_ARCHITECTURES ${FERRULE_CUDA_ARCHITECTURES})
enable_language(CUDA)
find_package(CUDAToolkit 12.8 REQUIRED)
set(CMAKE_CUDA_FLAGS_RELEASE "-O2 -DNDEBUG")

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp *.cu)
list(FILTER sources EXCLUDE REGEX "/(hopper|nccl)/[^/]*$")
file(GLOB hopper_sources CONFIGURE_DEPENDS hopper/*.cpp hopper/*.cu)
# The module does not link the backend layer, which loads it.
add_library(ferrule_cuda MODULE ${sources} ../outputs.cpp)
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
