pkg_check_modules(pcre2 REQUIRED IMPORTED_TARGET libpcre2-8)
pkg_check_modules(utf8proc REQUIRED IMPORTED_TARGET libutf8proc)
ferrule_layer(text USES core LIBRARIES PkgConfig::pcre2 PkgConfig::utf8proc)

file(GLOB jinja_sources CONFIGURE_DEPENDS jinja/*.cpp)
target_sources(ferrule_text PRIVATE ${jinja_sources})
