pkg_check_modules(pcre2 REQUIRED IMPORTED_TARGET libpcre2-8)
pkg_check_modules(utf8proc REQUIRED IMPORTED_TARGET libutf8proc)
find_library(XGRAMMAR_LIBRARY xgrammar REQUIRED) # ./run builds it by cmake/xgrammar
find_path(XGRAMMAR_HEADERS xgrammar/xgrammar.h REQUIRED)
add_library(xgrammar STATIC IMPORTED)
set_target_properties(xgrammar PROPERTIES IMPORTED_LOCATION ${XGRAMMAR_LIBRARY})
target_include_directories(xgrammar INTERFACE ${XGRAMMAR_HEADERS})
target_link_libraries(xgrammar INTERFACE ferrule_text) # it calls back into rules/meter.cpp
ferrule_layer(text USES core LIBRARIES PkgConfig::pcre2 PkgConfig::utf8proc xgrammar FOLDERS chat jinja reply rules)

if(FERRULE_TESTS)
  add_executable(grammar_probe ${PROJECT_SOURCE_DIR}/tests/text/probe/main.cpp)
  target_link_libraries(grammar_probe PRIVATE ferrule_text)
  target_compile_options(grammar_probe PRIVATE -O1)
endif()
