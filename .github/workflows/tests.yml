# The parts that run on a laptop, on each kind of laptop. .ci/run is the full check, on Linux.
name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  systems:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install --editable '.[test,web]'
      - run: >-
          python -m pytest --numprocesses auto --dist loadfile
          tests/kernels tests/models tests/filters tests/storage tests/io tests/engine tests/batch
          tests/viewer
      - run: sepdask demo

  napari:
    runs-on: ubuntu-latest
    container: python:3.11-bookworm
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: bash .ci/install-desktop
      - run: make test-viewer
