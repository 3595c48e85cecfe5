find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(prometheus-cpp REQUIRED)
# Only the header: its CMake target would turn on TLS and compression, which we do not serve.
find_path(HTTPLIB_INCLUDE_DIR httplib.h REQUIRED)

ferrule_layer(server USES workers LIBRARIES OpenSSL::Crypto prometheus-cpp::core FOLDERS apis http)
target_include_directories(ferrule_server SYSTEM PRIVATE ${HTTPLIB_INCLUDE_DIR})
# Nearly every file here instantiates nlohmann's templates, and the work that counts is in other layers.
target_compile_options(ferrule_server PRIVATE -O1)
add_subdirectory(admin)
