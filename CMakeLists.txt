cmake_minimum_required(VERSION 3.18)
project(halograph LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

# The modules take plain arrays and never link against torch, so upgrading torch needs no rebuild.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(OpenMP REQUIRED)

add_subdirectory(kernels/cpu/csrc)
add_subdirectory(trainer/csrc)
add_subdirectory(tasks/csrc)
