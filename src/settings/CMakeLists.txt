find_package(CLI11 REQUIRED)
find_package(yaml-cpp REQUIRED)

ferrule_layer(settings USES core LIBRARIES CLI11::CLI11 yaml-cpp::yaml-cpp)
# Nothing here is hot, and CLI11 is slow to compile.
target_compile_options(ferrule_settings PRIVATE -O1)
