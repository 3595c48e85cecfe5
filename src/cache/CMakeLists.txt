pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)
ferrule_layer(cache USES nn LIBRARIES PkgConfig::xxhash)
