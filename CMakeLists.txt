cmake_minimum_required(VERSION 3.25)
project(dcl_fast LANGUAGES CXX)

set(DCL_FAST_CUDA AUTO CACHE STRING "Build the CUDA kernel: ON, OFF, or AUTO (if nvcc is found)")
option(DCL_FAST_WERROR "Treat warnings as errors" OFF)
set(DCL_FAST_SANITIZE "" CACHE STRING "Build the test driver with these sanitizers, not the module")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${DCL_FAST_WERROR})
include_directories(csrc)
# Fused multiply-adds are written out, so that every code path rounds alike.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-ffp-contract=off>")
if(DCL_FAST_SANITIZE)
  # Light optimisation and no unrolling, or the instrumented kernels take minutes to compile.
  add_compile_options(-fsanitize=${DCL_FAST_SANITIZE} -fno-sanitize-recover=all -O1 -g1 -DDCL_UNROLL=)
  add_link_options(-fsanitize=${DCL_FAST_SANITIZE})
endif()

find_package(Threads REQUIRED)
add_library(dcl_core STATIC csrc/plan.cpp csrc/cpu/cpu.cpp)
target_link_libraries(dcl_core PUBLIC Threads::Threads)

function(dcl_cpu_kernel name)
  add_library(dcl_${name} OBJECT csrc/cpu/kernel.cpp)
  target_compile_definitions(dcl_${name} PRIVATE DCL_ISA=${name})
  target_compile_options(dcl_${name} PRIVATE ${ARGN})
  target_sources(dcl_core PRIVATE $<TARGET_OBJECTS:dcl_${name}>)
endfunction()

dcl_cpu_kernel(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  dcl_cpu_kernel(avx2 -mavx2 -mfma)
  dcl_cpu_kernel(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
endif()

if(DCL_FAST_SANITIZE)
  add_executable(driver tests/native/driver.cpp)
  target_link_libraries(driver PRIVATE dcl_core)
  # Two warps a block keep the count of host threads small, and still take every path.
  target_compile_definitions(driver PRIVATE DCL_BLOCK_THREADS=64)
  return()
endif()

# GCC's OpenMP runtime is the one that torch loads on Linux, so both share one team of threads.
# Another compiler's would be a second runtime in the process; those builds use std::thread.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  find_package(OpenMP REQUIRED COMPONENTS CXX)
  target_link_libraries(dcl_core PUBLIC OpenMP::OpenMP_CXX)
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m pybind11 --cmakedir
                OUTPUT_VARIABLE pybind11_hint OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(pybind11 CONFIG REQUIRED HINTS "${pybind11_hint}")
pybind11_add_module(_C NO_EXTRAS csrc/bindings.cpp csrc/watch.cpp)
target_link_libraries(_C PRIVATE dcl_core)

include(cmake/Cuda.cmake)
if(DCL_FAST_CUDA)
  dcl_find_nvcc()
endif()
if(DCL_FAST_CUDA AND CMAKE_CUDA_COMPILER)
  enable_language(CUDA)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
    message(FATAL_ERROR "${CMAKE_CUDA_COMPILER} is older than CUDA 12. Name a newer nvcc in "
                        "CUDACXX, or set DCL_FAST_CUDA=OFF for a CPU-only build.")
  endif()
  dcl_cuda_architectures(architectures names)
  add_library(dcl_cuda STATIC csrc/cuda/launch.cu)
  # The runtime is linked statically, so the module also imports where there is no driver.
  set_target_properties(dcl_cuda _C PROPERTIES CUDA_RUNTIME_LIBRARY Static)
  set_target_properties(dcl_cuda PROPERTIES CUDA_STANDARD 17 CUDA_ARCHITECTURES "${architectures}")
  # Division and roots within 2 units in the last place, over the whole range: the exact ones are
  # calls, which cost registers. Equal members stay exact either way.
  target_compile_options(dcl_cuda PRIVATE --threads=0 --fmad=false --prec-div=false
                                          --prec-sqrt=false)
  target_link_libraries(_C PRIVATE dcl_cuda)
  target_compile_definitions(_C PRIVATE DCL_CUDA_ARCHITECTURES="${names}"
                                        DCL_CUDA_VERSION="${CMAKE_CUDA_COMPILER_VERSION}")
elseif(DCL_FAST_CUDA AND NOT DCL_FAST_CUDA STREQUAL "AUTO")
  message(FATAL_ERROR "DCL_FAST_CUDA is ${DCL_FAST_CUDA}, but no nvcc was found. Name it in CUDACXX.")
else()
  message(STATUS "dcl_fast: building without CUDA")
endif()
