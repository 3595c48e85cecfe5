# Configures the project on Linux for macOS on Arm, with what ./run has installed in $FERRULE_CACHE.
set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_VERSION 23)
set(CMAKE_SYSTEM_PROCESSOR arm64)

set(cache $ENV{FERRULE_CACHE})
set(CMAKE_OSX_SYSROOT ${cache}/macos/sdk)
set(CMAKE_CXX_COMPILER ${cache}/env/bin/clang++-22)
set(CMAKE_CXX_COMPILER_TARGET arm64-apple-macos14)
set(CMAKE_AR ${cache}/macos/bin/llvm-ar)
set(CMAKE_RANLIB ${cache}/macos/bin/llvm-ranlib)
set(CMAKE_INSTALL_NAME_TOOL ${cache}/macos/bin/llvm-install-name-tool)

# A library is found among those for macOS, or else in the Linux environment, for its headers.
set(CMAKE_PREFIX_PATH ${cache}/macos-libraries ${cache}/env)
set(CMAKE_CXX_FLAGS_INIT "--no-default-config -nostdinc++ -isystem ${cache}/macos/include/c++/v1 \
-isystem ${cache}/macos-libraries/include -isystem ${CMAKE_CURRENT_LIST_DIR}/include")
foreach(kind EXE SHARED MODULE)
  set(CMAKE_${kind}_LINKER_FLAGS_INIT
      "-fuse-ld=lld -B${cache}/macos/bin -L${cache}/macos-libraries/lib -L${CMAKE_CURRENT_LIST_DIR}/lib")
endforeach()
