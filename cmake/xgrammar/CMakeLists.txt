# Builds XGrammar from the source in XGRAMMAR_SOURCE. ./run does this once, and installs it beside the other libraries.
# Its own build asks for -O3, link-time optimization and -Werror.
cmake_minimum_required(VERSION 3.28)
project(xgrammar LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# Puts `code` after the one place in a source file that reads `anchor`.
function(insert_after file anchor code)
  file(READ ${XGRAMMAR_SOURCE}/cpp/${file} text)
  string(FIND "${text}" "${anchor}" first)
  string(FIND "${text}" "${anchor}" last REVERSE)
  if(first EQUAL -1 OR NOT first EQUAL last)
    message(FATAL_ERROR "${file} does not hold this exactly once: ${anchor}")
  endif()
  string(FIND "${text}" "${anchor} ${code}" done)
  if(done EQUAL -1)
    string(REPLACE "${anchor}" "${anchor} ${code}" text "${text}")
    file(WRITE ${XGRAMMAR_SOURCE}/cpp/${file} "${text}")
  endif()
endfunction()

# A short pattern can keep the library busy for hours, and it has no way to be stopped. So its inner loops report to
# Charge() in src/text/rules/meter.cpp, with the bytes that they keep, and that throws when a limit is passed.
set(charge "void Charge(std::size_t); Charge")
insert_after(earley_parser.cc "::Scan(const ParserState& state, const uint8_t ch) {" "${charge}(sizeof(state));")
insert_after(earley_parser.cc "::IsVisited(const ParserState& state) const {" "${charge}(0);")
insert_after(grammar_builder.cc "::AddGrammarExpr(const GrammarExpr& grammar_expr) {" "${charge}(12 + 4 * grammar_expr.size());")
insert_after(fsm.cc "bool is_equiv_successor = false;" "void Charge(std::size_t); for (int i = 0; i < n; ++i) Charge(0);")
# This looks through the whole grammar for each new mask, to speed up rules that have such a name.
insert_after(grammar_compiler.cc "generated_cache.try_emplace(cache_state, std::move(generated_mask));"
             "if (grammar->GetRule(state.rule_id).name.find(\"_repeat\") != std::string::npos)")
# A mask that rejects few tokens is kept as a list of those, and the matcher then does not see that it allows the rest.
# Rules::with_length() in src/text/rules/rules.cpp depends on its seeing that.
insert_after(compiled_grammar.cc "auto size_rej = rejected_indices.size();"
             "if (size_rej < USE_BITSET_THRESHOLD) size_rej = USE_BITSET_THRESHOLD;")

# The engine is optimized. The rest has to link, but reads formats that Ferrule never gives it.
set(engine compiled_grammar earley_parser fsm fsm_builder grammar_builder grammar_compiler grammar_functor
           grammar_matcher grammar_parser tokenizer_info)
list(TRANSFORM engine REPLACE ".+" "${XGRAMMAR_SOURCE}/cpp/\\0.cc")
set_source_files_properties(${engine} PROPERTIES COMPILE_OPTIONS -O2)
file(GLOB sources ${XGRAMMAR_SOURCE}/cpp/*.cc ${XGRAMMAR_SOURCE}/cpp/support/*.cc)
file(GLOB converters ${XGRAMMAR_SOURCE}/cpp/converter_ext/*.cc)

add_library(xgrammar STATIC ${sources} ${converters})
set_source_files_properties(${converters} PROPERTIES UNITY_GROUP converters)
set_target_properties(xgrammar PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
target_include_directories(xgrammar PRIVATE ${XGRAMMAR_SOURCE}/include ${XGRAMMAR_SOURCE}/3rdparty/picojson
                                            ${XGRAMMAR_SOURCE}/3rdparty/dlpack/include)
target_compile_options(xgrammar PRIVATE -w)
# Its errors and warnings go to two functions in src/text/rules/meter.cpp.
target_compile_definitions(xgrammar PRIVATE NDEBUG XGRAMMAR_LOG_CUSTOMIZE=1 XGRAMMAR_ENABLE_CPPTRACE=0
                                            XGRAMMAR_ENABLE_INTERNAL_CHECK=0)

install(TARGETS xgrammar DESTINATION lib)
install(DIRECTORY ${XGRAMMAR_SOURCE}/include/xgrammar ${XGRAMMAR_SOURCE}/3rdparty/dlpack/include/dlpack
        DESTINATION include)
