find_package(CURL 7.87 REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
ferrule_layer(hub USES checkpoint LIBRARIES CURL::libcurl OpenSSL::Crypto)

if(FERRULE_TESTS)
  add_executable(weights_probe ${PROJECT_SOURCE_DIR}/tests/checkpoint/probe/weights_probe.cpp)
  target_link_libraries(weights_probe PRIVATE ferrule_hub)
endif()
