find_package(CURL 7.87 REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
pkg_check_modules(ADAPTER_PCRE2 REQUIRED IMPORTED_TARGET libpcre2-8)
ferrule_layer(weights USES core LIBRARIES CURL::libcurl OpenSSL::Crypto PkgConfig::ADAPTER_PCRE2)

if(FERRULE_TESTS)
  add_executable(weights_probe ${PROJECT_SOURCE_DIR}/tests/weights/probe/weights_probe.cpp)
  target_link_libraries(weights_probe PRIVATE ferrule_weights)
endif()
