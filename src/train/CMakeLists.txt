pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)
ferrule_layer(train USES models data generate LIBRARIES PkgConfig::xxhash)
