# A module of its own, so that a GPU works without NCCL.
find_path(FERRULE_NCCL_INCLUDE nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
find_library(FERRULE_NCCL_LIBRARY nccl HINTS ${CUDAToolkit_LIBRARY_DIR})
if(NOT FERRULE_NCCL_INCLUDE OR NOT FERRULE_NCCL_LIBRARY)
  message(STATUS "Building without NCCL")
  return()
endif()

add_library(ferrule_nccl MODULE nccl_link.cpp ../handles.cpp)
set_target_properties(ferrule_nccl PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_include_directories(ferrule_nccl PRIVATE ${PROJECT_BINARY_DIR}/layers/backend)
target_include_directories(ferrule_nccl SYSTEM PRIVATE ${FERRULE_NCCL_INCLUDE})
target_link_libraries(ferrule_nccl PRIVATE ferrule_core CUDA::cudart_static ${FERRULE_NCCL_LIBRARY})
