pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)
pkg_check_modules(arrow_codecs REQUIRED IMPORTED_TARGET liblz4 libzstd)
find_package(EXPAT MODULE REQUIRED)
find_package(ICU MODULE REQUIRED COMPONENTS uc)
find_package(LibArchive MODULE REQUIRED)
find_package(ZLIB MODULE REQUIRED)
find_library(NANOARROW_LIBRARY nanoarrow_ipc REQUIRED) # ./run builds it by cmake/nanoarrow
find_path(NANOARROW_HEADERS nanoarrow/nanoarrow.h REQUIRED)
add_library(nanoarrow STATIC IMPORTED)
set_target_properties(nanoarrow PROPERTIES IMPORTED_LOCATION ${NANOARROW_LIBRARY})
target_include_directories(nanoarrow INTERFACE ${NANOARROW_HEADERS})
target_link_libraries(nanoarrow INTERFACE PkgConfig::arrow_codecs)
ferrule_layer(data USES text hub FOLDERS formats
              LIBRARIES PkgConfig::xxhash EXPAT::EXPAT ICU::uc LibArchive::LibArchive ZLIB::ZLIB nanoarrow)

if(FERRULE_TESTS)
  add_executable(text_probe ${PROJECT_SOURCE_DIR}/tests/data/probe/main.cpp)
  target_link_libraries(text_probe PRIVATE ferrule_data)
endif()
