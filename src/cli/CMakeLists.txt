ferrule_layer(cli USES server convert)
add_executable(ferrule program/main.cpp)
target_link_libraries(ferrule PRIVATE ferrule_cli)
foreach(target ferrule_cli ferrule)
  target_compile_definitions(${target} PRIVATE FERRULE_VERSION="${PROJECT_VERSION}")
  # Nothing here is hot, but its copies of the standard library's templates are the ones that the whole program gets.
  target_compile_options(${target} PRIVATE -O1)
endforeach()
