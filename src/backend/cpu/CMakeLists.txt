option(FERRULE_ONEDNN "Use oneDNN for matrix products, if it is installed" ON)

find_package(hwy REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
target_sources(ferrule_backend PRIVATE ${sources})
target_link_libraries(ferrule_backend PRIVATE hwy::hwy OpenMP::OpenMP_CXX)

# Each kernel is compiled for the baseline and for these: AVX2, AVX-512, AVX-512 with bfloat16, NEON with bfloat16.
# The kernels also take the vector length for a constant, which rules out SVE and RVV. HWY_NEON adds only AES to Arm's
# baseline, and on Apple's cores bfloat16 products have a lower peak rate than float32 ones.
set(unused_targets HWY_SSSE3 HWY_SSE4 HWY_AVX3_SPR HWY_AVX10_2 HWY_NEON HWY_OS_APPLE*HWY_NEON_BF16 HWY_ALL_SVE HWY_RVV)
list(JOIN unused_targets "|" unused_targets)
set_source_files_properties(
  ${sources} TARGET_DIRECTORY ferrule_backend
  PROPERTIES COMPILE_DEFINITIONS "HWY_DISABLED_TARGETS=(${unused_targets}|HWY_AVX3_DL)")
# Only integer products gain from AVX-512 with VNNI, and on Arm they gain nothing from bfloat16.
set_source_files_properties(
  matmul/integer_rows.cpp matmul/integer_tiles.cpp TARGET_DIRECTORY ferrule_backend
  PROPERTIES COMPILE_DEFINITIONS "HWY_DISABLED_TARGETS=(${unused_targets}|HWY_NEON_BF16)")
# The device lists the targets that it is compiled with.
set_source_files_properties(
  cpu_device.cpp TARGET_DIRECTORY ferrule_backend
  PROPERTIES COMPILE_DEFINITIONS "HWY_DISABLED_TARGETS=(${unused_targets})")

if(FERRULE_ONEDNN)
  find_package(dnnl CONFIG QUIET)
endif()
# A build of oneDNN on another runtime would bring a second set of threads.
if(FERRULE_ONEDNN AND dnnl_FOUND AND DNNL_CPU_RUNTIME STREQUAL "OMP")
  target_link_libraries(ferrule_backend PRIVATE DNNL::dnnl)
  target_compile_definitions(ferrule_backend PRIVATE FERRULE_HAS_ONEDNN)
  message(STATUS "Matrix products: Highway, and oneDNN ${dnnl_VERSION}")
else()
  message(STATUS "Matrix products: Highway only")
endif()
