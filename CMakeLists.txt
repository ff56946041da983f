cmake_minimum_required(VERSION 3.18)

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(fastbev VERSION ${version} LANGUAGES C CXX)

set(FASTBEV_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO if nvcc is found")
set(FASTBEV_SANITIZE "" CACHE STRING "Sanitizers for host code, such as address,undefined")
option(FASTBEV_WERROR "Treat warnings as errors" OFF)
option(FASTBEV_TESTS "Build the native tests and examples" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

include(native/cuda.cmake)
include(native/library.cmake)

if(SKBUILD)
  add_subdirectory(native/python)
endif()
if(FASTBEV_TESTS)
  enable_testing()
  add_subdirectory(native/tests)
  add_subdirectory(examples)
endif()
