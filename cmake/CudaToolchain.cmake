# Selects nvcc, its host compiler and the GPU architectures, or stops with an error that gives the
# fix. Reads TORCHLOT_CUDA, TORCHLOT_NATIVE and TORCH_CUDA_VERSION. Sets `cuda_enabled`, and the
# CMAKE_CUDA_* variables that enable_language(CUDA) reads. The tests run it with `cmake -P`.

set(cuda_enabled FALSE)
# 12.1 lifted the limit of 4 KiB on a kernel's parameters.
set(min_nvcc_version 12.1)
set(min_architecture 75)

function(fail_cuda_configuration)
  message(FATAL_ERROR "torchlot: " ${ARGN}
    " To build without CUDA, set CMAKE_ARGS=-DTORCHLOT_CUDA=OFF.")
endfunction()

# Sets `result` to the compute capabilities of the installed GPUs, such as 7.5 and 9.0.
function(get_gpu_capabilities result)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE output RESULT_VARIABLE status ERROR_QUIET)
  set(${result} "")
  if(status EQUAL 0)
    string(REGEX MATCHALL "[0-9]+[.][0-9]" ${result} "${output}")
  endif()
  return(PROPAGATE ${result})
endfunction()

function(validate_nvcc_version)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE output ERROR_QUIET)
  string(REGEX MATCH "^[0-9]+" torch_major ${TORCH_CUDA_VERSION})
  set(fix "Install CUDA toolkit ${TORCH_CUDA_VERSION}, and set CUDACXX to the path of its nvcc.")
  if(NOT output MATCHES "release (([0-9]+)[.][0-9]+)")
    fail_cuda_configuration("`${CMAKE_CUDA_COMPILER} --version` reported no nvcc release. ${fix}")
  elseif(CMAKE_MATCH_1 VERSION_LESS min_nvcc_version)
    fail_cuda_configuration("${CMAKE_CUDA_COMPILER} is nvcc ${CMAKE_MATCH_1}, but "
      "${min_nvcc_version} or later is required. ${fix}")
  elseif(NOT CMAKE_MATCH_2 EQUAL torch_major)
    fail_cuda_configuration("${CMAKE_CUDA_COMPILER} is nvcc ${CMAKE_MATCH_1}, but torch was built "
      "with CUDA ${TORCH_CUDA_VERSION}, and the major versions must match. ${fix} "
      "Or install a torch that was built with CUDA ${CMAKE_MATCH_2}.")
  endif()
endfunction()

# Sets `result` to the first compiler with which nvcc compiles C++20. Each nvcc rejects compilers
# that are newer than itself: 13.0 accepts GCC up to 15.
function(find_host_compiler result)
  set(requested ${CMAKE_CUDA_HOST_COMPILER} $ENV{CUDAHOSTCXX})
  set(candidates ${requested} ${CMAKE_CXX_COMPILER} $ENV{NVCC_CCBIN}
    g++-15 g++-14 g++-13 g++-12 g++-11 g++ /usr/bin/g++ clang++)
  list(REMOVE_DUPLICATES candidates)
  set(probe ${CMAKE_CURRENT_BINARY_DIR}/host_compiler_probe.cu)
  file(WRITE ${probe} "#include <span>\n__global__ void probe(std::span<float>) {}\n")
  set(rejected "")
  foreach(candidate IN LISTS candidates)
    unset(path)
    find_program(path ${candidate} NO_CACHE)
    if(path)
      execute_process(
        COMMAND ${CMAKE_CUDA_COMPILER} -ccbin ${path} -std=c++20 -c ${probe} -o ${probe}.o
        RESULT_VARIABLE status OUTPUT_VARIABLE output ERROR_VARIABLE output)
      if(status EQUAL 0)
        set(${result} ${path})
        return(PROPAGATE ${result})
      endif()
      string(REGEX MATCH "[^\n]*(error|fatal)[^\n]*" first_error "${output}")
      string(REPLACE ";" "," first_error "${first_error}")
      string(APPEND rejected "  ${path}: ${first_error}\n")
    endif()
    if(candidate IN_LIST requested)
      message(WARNING "torchlot: nvcc cannot use the requested host compiler, ${candidate}. "
        "Searching for a supported one. Unset CUDAHOSTCXX to silence this warning.")
    endif()
  endforeach()
  fail_cuda_configuration("${CMAKE_CUDA_COMPILER} rejected every host compiler:\n${rejected}"
    "Install a GCC that it supports (for example `apt install g++-13`), and set CUDAHOSTCXX to "
    "its path.")
endfunction()

# Converts entries in the syntax of TORCH_CUDA_ARCH_LIST, such as 7.5, 9.0a+PTX or Ampere, to
# CMake's. `origin` names the source of `entries` in messages.
function(convert_architectures result origin entries)
  string(REGEX REPLACE "[ ,]+" ";" entries "${entries}")
  foreach(alias IN ITEMS Turing=7.5 Ampere=8.0,8.6 Ada=8.9 Hopper=9.0 Blackwell=10.0,12.0)
    string(REGEX MATCH "(.*)=(.*)" alias ${alias})
    list(TRANSFORM entries REPLACE "^${CMAKE_MATCH_1}$" "${CMAKE_MATCH_2}+PTX")
  endforeach()
  string(REPLACE "," ";" entries "${entries}")
  list(REMOVE_ITEM entries "")
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-arch OUTPUT_VARIABLE output)
  string(REGEX MATCHALL "[0-9]+" nvcc_architectures "${output}")

  set(architectures "")
  foreach(entry IN LISTS entries)
    if(NOT entry MATCHES "^([0-9]+)[.]([0-9])([af]?)([+]PTX)?$")
      fail_cuda_configuration("${origin} has the invalid entry '${entry}'. "
        "Use compute capabilities, as in TORCH_CUDA_ARCH_LIST=\"7.5 9.0+PTX\".")
    endif()
    set(number ${CMAKE_MATCH_1}${CMAKE_MATCH_2})
    if(number LESS min_architecture)
      message(WARNING "torchlot: skipping sm_${number} in ${origin}: "
        "the kernels require sm_${min_architecture} or later.")
    elseif(NOT number IN_LIST nvcc_architectures)
      fail_cuda_configuration("${CMAKE_CUDA_COMPILER} does not support sm_${number} in ${origin}. "
        "Upgrade the CUDA toolkit, or set TORCH_CUDA_ARCH_LIST to an earlier architecture with "
        "PTX, such as 9.0+PTX.")
    elseif(CMAKE_MATCH_4)
      list(APPEND architectures ${number}${CMAKE_MATCH_3})
    else()
      list(APPEND architectures ${number}${CMAKE_MATCH_3}-real)
    endif()
  endforeach()
  if(NOT architectures)
    fail_cuda_configuration("${origin} has no architecture of sm_${min_architecture} or later. "
      "Set TORCH_CUDA_ARCH_LIST to the GPUs to build for, such as 7.5.")
  endif()
  list(REMOVE_DUPLICATES architectures)
  set(${result} ${architectures} PARENT_SCOPE)
endfunction()

if(NOT TORCHLOT_CUDA)
  message(STATUS "torchlot: building without CUDA, because TORCHLOT_CUDA is OFF")
  return()
elseif(NOT TORCH_CUDA_VERSION)
  message(STATUS "torchlot: building without CUDA, because the installed torch has no CUDA support")
  return()
endif()

get_gpu_capabilities(gpu_capabilities)
set(torch_architectures "$ENV{TORCH_CUDA_ARCH_LIST}")
list(REMOVE_ITEM torch_architectures native)
if(NOT CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES "$ENV{CUDAARCHS}")
endif()
set(has_target_gpu FALSE)
if(CMAKE_CUDA_ARCHITECTURES OR torch_architectures OR gpu_capabilities)
  set(has_target_gpu TRUE)
elseif(TORCHLOT_NATIVE)
  message(STATUS "torchlot: building without CUDA, because nvidia-smi lists no GPU. "
    "Set TORCH_CUDA_ARCH_LIST to build the kernels anyway.")
  return()
endif()

if(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER "$ENV{CUDACXX}")
endif()
if(NOT CMAKE_CUDA_COMPILER)
  unset(CMAKE_CUDA_COMPILER)
  find_program(CMAKE_CUDA_COMPILER nvcc NO_CACHE
    PATHS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda PATH_SUFFIXES bin)
endif()
if(NOT CMAKE_CUDA_COMPILER)
  set(level STATUS)
  if(has_target_gpu)
    set(level WARNING)
  endif()
  message(${level} "torchlot: building without CUDA, because nvcc was not found. To use a GPU, "
    "install CUDA toolkit ${TORCH_CUDA_VERSION}, add its nvcc to PATH, and rebuild.")
  return()
endif()

validate_nvcc_version()
find_host_compiler(CMAKE_CUDA_HOST_COMPILER)
# enable_language(CUDA) prefers the environment variable.
set(ENV{CUDAHOSTCXX} ${CMAKE_CUDA_HOST_COMPILER})

if(NOT CMAKE_CUDA_ARCHITECTURES)
  if(torch_architectures)
    convert_architectures(CMAKE_CUDA_ARCHITECTURES TORCH_CUDA_ARCH_LIST "${torch_architectures}")
  elseif(gpu_capabilities)
    list(TRANSFORM gpu_capabilities APPEND +PTX)
    convert_architectures(CMAKE_CUDA_ARCHITECTURES "nvidia-smi's GPU list" "${gpu_capabilities}")
  else()
    # Later GPUs compile the sm_90 PTX when they first load it.
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)
  endif()
endif()
set(cuda_enabled TRUE)
message(STATUS "torchlot: nvcc: ${CMAKE_CUDA_COMPILER}")
message(STATUS "torchlot: nvcc's host compiler: ${CMAKE_CUDA_HOST_COMPILER}")
message(STATUS "torchlot: GPU architectures: ${CMAKE_CUDA_ARCHITECTURES}")
