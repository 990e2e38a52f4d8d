# Compiles .cu files with NVCC. CMake's own CUDA support is not used, because it fixes the compiler for good, and we
# may have to try a second one in the same build folder.

# Sets `gencode`. For "all": machine code for Ampere, Ada, Hopper and Blackwell, as far as NVCC knows them, Ampere's PTX
# for whatever comes next, and Turing's, which has no tensor-core kernels.
function(choose_gencode)
  execute_process(COMMAND "${NVCC}" --list-gpu-code RESULT_VARIABLE result OUTPUT_VARIABLE known ERROR_VARIABLE log)
  if(NOT result EQUAL 0)
    message(FATAL_ERROR "It does not run (${result}). ${log}")
  endif()
  if(ARCHITECTURES AND NOT ARCHITECTURES STREQUAL all)
    string(REPLACE "," ";" generations "${ARCHITECTURES}")
    list(TRANSFORM generations REPLACE "(.+)" "-gencode=arch=compute_\\1,code=[sm_\\1,compute_\\1]")
    set(gencode "${generations}" PARENT_SCOPE)
    return()
  endif()
  set(codes compute_80)
  foreach(code sm_80 sm_90 sm_100 sm_120)
    if(known MATCHES "${code}")
      list(APPEND codes ${code})
    endif()
  endforeach()
  list(JOIN codes "," codes)
  # One front-end pass serves all the machine code.
  set(gencode "-gencode=arch=compute_80,code=[${codes}]" "-gencode=arch=compute_75,code=compute_75" PARENT_SCOPE)
endfunction()

# Sets `cudart` to the static runtime that belongs to NVCC.
function(find_cudart)
  execute_process(COMMAND "${NVCC}" --dryrun probe.cu OUTPUT_VARIABLE log ERROR_VARIABLE log)
  string(REGEX MATCH "#\\$ TOP=([^\n]*)" top "${log}")
  set(top "${CMAKE_MATCH_1}")
  find_library(library libcudart_static.a NO_CACHE REQUIRED
               HINTS "${top}/lib64" "${top}/lib" "${top}/targets/${CMAKE_SYSTEM_PROCESSOR}-linux/lib")
  set(cudart "${library}" PARENT_SCOPE)
endfunction()

# Adds the sources, and the CUDA runtime, to a target. A file such as x.sm_90a.cu uses instructions that no other
# generation has, and is always compiled for that one alone.
function(target_cuda_sources target)
  choose_gencode()
  find_cudart()
  set(flags -std=c++17 -O2 -ccbin "${CMAKE_CXX_COMPILER}" -Xcompiler=-fPIC,-fvisibility=hidden -Xfatbin=-compress-all
            "-I${CMAKE_CURRENT_SOURCE_DIR}")
  if(STRICT)
    list(APPEND flags -Werror=all-warnings)
  endif()
  if(CMAKE_BUILD_TYPE MATCHES "Deb")
    list(APPEND flags -g -lineinfo)
  endif()
  foreach(source IN LISTS ARGN)
    string(REPLACE "/" "." object "${source}.o")
    set(object "${CMAKE_CURRENT_BINARY_DIR}/${object}")
    set(targets ${gencode})
    if(source MATCHES "\\.sm_([0-9]+a)\\.cu$")
      set(targets "-gencode=arch=compute_${CMAKE_MATCH_1},code=sm_${CMAKE_MATCH_1}")
    endif()
    add_custom_command(
      OUTPUT "${object}"
      COMMAND "${NVCC}" ${flags} ${targets} -MD -MF "${object}.d"
              -c "${CMAKE_CURRENT_SOURCE_DIR}/${source}" -o "${object}"
      DEPENDS "${source}"
      DEPFILE "${object}.d"
      COMMENT "Building CUDA object ${source}"
      VERBATIM)
    target_sources(${target} PRIVATE "${object}")
  endforeach()
  target_link_libraries(${target} PRIVATE "${cudart}" ${CMAKE_DL_LIBS} rt pthread)
endfunction()
