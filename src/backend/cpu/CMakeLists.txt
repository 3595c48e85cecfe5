target_sources(ferrule_backend PRIVATE cpu_device.cpp)
