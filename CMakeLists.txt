# Builds the libraries in a project of their own (kernels/CMakeLists.txt), whose failure is recorded rather than
# fatal: the package works without them.
cmake_minimum_required(VERSION 3.21)
project(ort_ops LANGUAGES NONE)

set(ORT_OPS_CUDA AUTO CACHE STRING "Build the CUDA library: ON, OFF, or AUTO for where there is a GPU")
option(ORT_OPS_STRICT "Fail on a warning, or if a library cannot be built" OFF)
set(ORT_OPS_NVCC "" CACHE FILEPATH "The only nvcc to try; by default the machine's, then PyPI's")
set(ORT_OPS_CUDA_ARCHITECTURES "" CACHE STRING "GPU generations, such as 90, 80;90 or all; by default the machine's")

set(staged "${CMAKE_BINARY_DIR}/lib")
configure_file(cmake/settings.cmake.in settings.cmake @ONLY)
add_custom_target(libraries ALL
  COMMAND "${CMAKE_COMMAND}" "-DSETTINGS=${CMAKE_BINARY_DIR}/settings.cmake"
          -P "${CMAKE_SOURCE_DIR}/cmake/build_libraries.cmake"
  USES_TERMINAL VERBATIM)

install(SCRIPT cmake/remove_stale.cmake)
install(DIRECTORY "${staged}/" DESTINATION ort_ops/lib USE_SOURCE_PERMISSIONS)
