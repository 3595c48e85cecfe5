find_package(yaml-cpp REQUIRED)

ferrule_layer(jobs USES plan convert LIBRARIES yaml-cpp::yaml-cpp FOLDERS recipe tables)
set_source_files_properties(serve_job.cpp PROPERTIES COMPILE_DEFINITIONS FERRULE_VERSION="${PROJECT_VERSION}")

# Tables of settings and recipes are not hot.
file(GLOB nested_sources */*.cpp)
set_source_files_properties(${nested_sources} PROPERTIES COMPILE_OPTIONS -O1)
