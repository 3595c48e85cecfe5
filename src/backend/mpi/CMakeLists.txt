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
if(NOT EXISTS ${MPI_PREFIX}/bin/mpiexec.hydra)
  return()
endif()
set(launcher ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/mpiexec.hydra)
file(MAKE_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
file(CREATE_LINK ${MPI_PREFIX}/bin/hydra_pmi_proxy ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/hydra_pmi_proxy SYMBOLIC)
if(APPLE)
  file(CREATE_LINK ${MPI_PREFIX}/bin/mpiexec.hydra ${launcher} SYMBOLIC)
  return()
endif()

find_program(FERRULE_PATCHELF patchelf REQUIRED)
add_library(ferrule_listen SHARED listen_address.cpp)
add_custom_command(
  OUTPUT ${launcher}
  COMMAND ${CMAKE_COMMAND} -E rm -f ${launcher}
  COMMAND ${CMAKE_COMMAND} -E copy ${MPI_PREFIX}/bin/mpiexec.hydra ${launcher}
  COMMAND ${FERRULE_PATCHELF} --add-needed $<TARGET_SONAME_FILE_NAME:ferrule_listen> ${launcher}
  COMMAND ${FERRULE_PATCHELF} --force-rpath --set-rpath ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}:${MPI_PREFIX}/lib ${launcher}
  DEPENDS ferrule_listen ${MPI_PREFIX}/bin/mpiexec.hydra
  VERBATIM)
add_custom_target(ferrule_launcher DEPENDS ${launcher})
add_dependencies(ferrule_mpi ferrule_launcher)
