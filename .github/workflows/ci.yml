name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 150
    steps:
      - uses: actions/checkout@v4
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/ferrule/ccache
            ~/.cache/ferrule/tidy
            ~/.cache/ferrule/macos/objects
          key: linux-${{ github.sha }}
          restore-keys: linux-
      - run: .ci/run

  macos:
    runs-on: macos-15
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v4
      - uses: actions/cache@v4
        with:
          path: ~/.cache/ferrule/ccache
          key: macos-${{ github.sha }}
          restore-keys: macos-
      - id: build
        run: ./run build
      # The runner's GPU is virtual. If MLX cannot open it, the report says why and covers the CPU alone.
      - name: Check the kernels
        shell: bash # which has pipefail
        run: build/bin/ferrule info --check | tee check.txt
      - if: ${{ !cancelled() && steps.build.outcome == 'success' }}
        run: ./run test
      - if: ${{ !cancelled() && steps.build.outcome == 'success' }}
        run: ./run package
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: macos
          path: |
            check.txt
            build/dist
