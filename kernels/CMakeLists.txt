# Driven by cmake/build_libraries.cmake, which passes NVCC, ARCHITECTURES and STRICT.
cmake_minimum_required(VERSION 3.21)
project(ort_ops_kernels LANGUAGES CXX)

set(NVCC "" CACHE FILEPATH "The CUDA compiler; with none, only the CPU library is defined")
set(ARCHITECTURES "${ARCHITECTURES}" CACHE STRING "GPU generations, separated by commas")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(exports "${CMAKE_CURRENT_SOURCE_DIR}/../cmake/exports.map")

file(GLOB_RECURSE host_sources RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" CONFIGURE_DEPENDS *.cc)
add_library(host_code OBJECT ${host_sources})
target_include_directories(host_code PRIVATE .)
# No flag changes a value: the first keeps results the same on every processor, and the others let loops with a
# comparison or a square root be vectorised.
target_compile_options(host_code PRIVATE -ffp-contract=off -fno-trapping-math -fno-math-errno
                       -Wall -Wextra $<$<BOOL:${STRICT}>:-Werror>)
# Matrix products would take twice as long without fused multiply-adds.
set_source_files_properties(primitives/cpu/gemm_tiles.cc PROPERTIES COMPILE_OPTIONS -ffp-contract=fast
                            SKIP_PRECOMPILE_HEADERS ON)
target_precompile_headers(host_code PRIVATE <algorithm> <cmath> <memory> <stdexcept> <string> <vector>)

function(add_plugin name)
  add_library(${name} MODULE $<TARGET_OBJECTS:host_code>)
  # nodelete: sessions keep pointers into the library after the options that loaded it are gone.
  target_link_options(${name} PRIVATE "LINKER:--version-script=${exports},--no-undefined,-z,nodelete"
                      $<$<CONFIG:Release>:-s>)
endfunction()

add_plugin(ort_ops_cpu)

if(NVCC)
  include(../cmake/nvcc.cmake)
  file(GLOB_RECURSE cuda_sources RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" CONFIGURE_DEPENDS *.cu)
  add_plugin(ort_ops_cuda)
  target_cuda_sources(ort_ops_cuda ${cuda_sources})
endif()
