find_package(yaml-cpp REQUIRED)

ferrule_layer(engine USES settings placement convert generate train LIBRARIES yaml-cpp::yaml-cpp)
set_source_files_properties(serve_job.cpp PROPERTIES COMPILE_DEFINITIONS FERRULE_VERSION="${PROJECT_VERSION}")

file(GLOB nested_sources CONFIGURE_DEPENDS */*.cpp)
target_sources(ferrule_engine PRIVATE ${nested_sources})
# Tables of settings and recipes are not hot.
set_source_files_properties(${nested_sources} PROPERTIES COMPILE_OPTIONS -O1)
