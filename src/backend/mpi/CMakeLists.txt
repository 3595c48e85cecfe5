# A module that only ranks load, so that one process needs no MPI.
option(FERRULE_MPI "Build the module for several ranks, if MPI is installed" ON)
pkg_search_module(MPI mpich ompi-c)
if(NOT FERRULE_MPI OR NOT MPI_FOUND)
  message(STATUS "Building without MPI")
  return()
endif()

# The library alone: pkg-config also lists its own dependencies, which need not be there to link with.
find_library(FERRULE_MPI_LIBRARY NAMES mpi mpich HINTS ${MPI_LIBRARY_DIRS} REQUIRED)
add_library(ferrule_mpi MODULE mpi_comm.cpp)
set_target_properties(ferrule_mpi PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_include_directories(ferrule_mpi PRIVATE ${PROJECT_BINARY_DIR}/layers/backend)
target_include_directories(ferrule_mpi SYSTEM PRIVATE ${MPI_INCLUDE_DIRS})
target_compile_definitions(ferrule_mpi PRIVATE MPICH_SKIP_MPICXX OMPI_SKIP_MPICXX)
target_link_libraries(ferrule_mpi PRIVATE ferrule_core ${FERRULE_MPI_LIBRARY})

# The launcher that belongs to this library, which the program looks for beside itself.
file(MAKE_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
foreach(program mpiexec.hydra hydra_pmi_proxy)
  if(EXISTS ${MPI_PREFIX}/bin/${program})
    file(CREATE_LINK ${MPI_PREFIX}/bin/${program} ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/${program} SYMBOLIC)
  endif()
endforeach()
