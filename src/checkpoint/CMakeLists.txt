pkg_check_modules(ADAPTER_PCRE2 REQUIRED IMPORTED_TARGET libpcre2-8)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)
ferrule_layer(checkpoint USES core LIBRARIES PkgConfig::ADAPTER_PCRE2 PkgConfig::xxhash FOLDERS adapter)
