# What builds Ferrule on every system. ./run adds the compiler and oneDNN for the system at hand,
# and creates the environment outside the checkout.
name: ferrule
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cmake=4
  - ninja=1
  - ccache=4
  - pkg-config
  - python=3.13
  - pip # fetches the sources of XGrammar and nanoarrow
  - clang-tools=22.1
  - libhwy=1.4
  - pcre2=10.47
  - libutf8proc=2.11
  - nlohmann_json=3.12
  - yaml-cpp=0.8
  - libcurl=8
  - openssl=3
  - xxhash=0.8
  - libduckdb=1.5 # reads Parquet
  - icu=78 # decodes text that is not UTF-8
  - libarchive=3.8=lgpl* # unpacks data sets and workbooks; its other build links LZO, which is under the GPL
  - expat=2 # parses workbooks
  - lz4-c # these two for compressed Arrow files
  - zstd
  - zlib # unlike libarchive, it compares the checksum of a .gz
  - mpich=5.0
  - cli11=2.7
  - cpp-httplib=0.43
  - prometheus-cpp=1.3
  - fmt=12.1
  - nanobind=2.12
  - clang-22=22.1 # for its own headers, which clang-tidy needs
  - gtest=1.17
  - rapidcheck=2023.4
