option(FERRULE_FUZZERS "Link each fuzz target with libFuzzer, as scripts/sanitize.py does" OFF)
set(targets safetensors config tokenizer template adapter)

add_library(fuzz_support STATIC folder.cpp mutator.cpp target.cpp)
target_include_directories(fuzz_support PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(fuzz_support PUBLIC ferrule_core)

if(NOT FERRULE_FUZZERS)
  list(TRANSFORM targets APPEND _target.cpp OUTPUT_VARIABLE sources)
  add_executable(fuzz_tests fuzz_test.cpp ${sources})
  target_compile_options(fuzz_support PUBLIC -O0) # they run for less time than they take to optimize
  target_link_libraries(fuzz_tests PRIVATE fuzz_support ferrule_text ferrule_checkpoint ferrule_models GTest::gmock_main)
  add_test(NAME fuzz COMMAND fuzz_tests)
  return()
endif()

# Only the readers' coverage should guide the search.
target_compile_options(fuzz_support PRIVATE -fno-sanitize=all)
foreach(name IN LISTS targets)
  add_executable(fuzz_${name} libfuzzer.cpp ${name}_target.cpp)
  target_compile_definitions(fuzz_${name} PRIVATE FERRULE_FUZZ_TARGET=${name}_target)
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  target_link_libraries(fuzz_${name} PRIVATE fuzz_support)
endforeach()
target_link_libraries(fuzz_safetensors PRIVATE ferrule_checkpoint)
target_link_libraries(fuzz_adapter PRIVATE ferrule_checkpoint)
target_link_libraries(fuzz_tokenizer PRIVATE ferrule_text)
target_link_libraries(fuzz_template PRIVATE ferrule_text)

# Declaring a model opens no device. Linking these layers would also build every kernel below them.
target_sources(fuzz_config PRIVATE $<TARGET_PROPERTY:ferrule_models,SOURCES> $<TARGET_PROPERTY:ferrule_nn,SOURCES>
                                   $<TARGET_PROPERTY:ferrule_ops,SOURCES>)
target_link_libraries(fuzz_config PRIVATE ferrule_checkpoint)
target_include_directories(fuzz_config PRIVATE $<TARGET_PROPERTY:ferrule_models,INTERFACE_INCLUDE_DIRECTORIES>)
