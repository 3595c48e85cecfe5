ferrule_layer(core LIBRARIES ${CMAKE_DL_LIBS})
target_link_libraries(ferrule_core PUBLIC fmt::fmt nlohmann_json::nlohmann_json Threads::Threads)
