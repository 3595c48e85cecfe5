pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)
ferrule_layer(data USES text LIBRARIES PkgConfig::xxhash)

if(FERRULE_TESTS)
  add_executable(text_probe ${PROJECT_SOURCE_DIR}/tests/data/probe/main.cpp)
  target_link_libraries(text_probe PRIVATE ferrule_data)
endif()
