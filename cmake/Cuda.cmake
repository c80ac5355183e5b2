# Finds a CUDA compiler and turns the architecture list into nvcc's terms.

function(dcl_is_recent result nvcc)
  execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE text ERROR_QUIET)
  if(NOT text MATCHES "release ([0-9]+)" OR CMAKE_MATCH_1 LESS 12)
    message(STATUS "dcl_fast: passing over ${nvcc}, which is not CUDA 12 or later")
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

# Sets CMAKE_CUDA_COMPILER, unless there is none. A recent toolkit in CUDA_HOME or on PATH wins
# over the one that pip installs into the build environment.
function(dcl_find_nvcc)
  if(CMAKE_CUDA_COMPILER)
    return()
  elseif(NOT "$ENV{CUDACXX}" STREQUAL "")
    set(nvcc "$ENV{CUDACXX}")
  else()
    find_program(nvcc nvcc HINTS ENV CUDA_HOME PATH_SUFFIXES bin NO_CACHE NO_CMAKE_SYSTEM_PATH
                 VALIDATOR dcl_is_recent)
  endif()
  if(NOT nvcc)
    execute_process(
      COMMAND "${Python_EXECUTABLE}" -c
              "import sys; print(';'.join(p + '/nvidia/cu13/bin' for p in sys.path), end='')"
      OUTPUT_VARIABLE wheels)
    find_program(nvcc nvcc PATHS ${wheels} /usr/local/cuda/bin NO_CACHE NO_DEFAULT_PATH
                 VALIDATOR dcl_is_recent)
  endif()
  if(nvcc)
    set(CMAKE_CUDA_COMPILER "${nvcc}" PARENT_SCOPE)
    # NVIDIA's wheels keep their libraries in lib/, where nvcc does not look.
    cmake_path(GET nvcc PARENT_PATH bin)
    if(EXISTS "${bin}/../lib/libcudart_static.a")
      set(CMAKE_CUDA_FLAGS_INIT "-L\"${bin}/../lib\"" PARENT_SCOPE)
    endif()
  endif()
endfunction()

# Sets `cmake_list` ("90-real;90-virtual") and `names` ("sm_90 compute_90") from
# TORCH_CUDA_ARCH_LIST, or else to all generations that this nvcc knows, with PTX for later ones.
function(dcl_cuda_architectures cmake_list names)
  set(wanted "$ENV{TORCH_CUDA_ARCH_LIST}")
  if(wanted STREQUAL "")
    if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8)
      set(wanted "7.0 8.0 9.0+PTX")
    elseif(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 13)
      set(wanted "7.0 8.0 9.0 10.0 12.0+PTX")
    else()
      set(wanted "7.5 8.0 9.0 10.0 12.0+PTX")
    endif()
  endif()
  string(REGEX MATCHALL "[^ ;,]+" wanted "${wanted}")
  foreach(entry IN LISTS wanted)
    if(NOT entry MATCHES "^([0-9]+)\\.([0-9][af]?)(\\+PTX)?$")
      message(FATAL_ERROR "TORCH_CUDA_ARCH_LIST: expected entries like 8.0 or 9.0+PTX, got '${entry}'")
    endif()
    set(number "${CMAKE_MATCH_1}${CMAKE_MATCH_2}")
    list(APPEND targets "${number}-real")
    list(APPEND labels "sm_${number}")
    if(CMAKE_MATCH_3)
      list(APPEND targets "${number}-virtual")
      list(APPEND labels "compute_${number}")
    endif()
  endforeach()
  list(JOIN labels " " labels)
  set(${cmake_list} "${targets}" PARENT_SCOPE)
  set(${names} "${labels}" PARENT_SCOPE)
endfunction()
