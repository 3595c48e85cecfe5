ferrule_layer(core LIBRARIES ${CMAKE_DL_LIBS})
target_link_libraries(ferrule_core PUBLIC fmt::fmt nlohmann_json::nlohmann_json Threads::Threads)
# Loading runs these loops over every weight, so they must vectorize.
set_source_files_properties(dtype.cpp quantize.cpp PROPERTIES COMPILE_OPTIONS "-O3;-fopenmp-simd;-fno-trapping-math")
