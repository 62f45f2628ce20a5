cmake_minimum_required(VERSION 4.4)
project(torchlot LANGUAGES CXX)

option(TORCHLOT_CUDA "Build the CUDA kernels where that is possible" ON)
option(TORCHLOT_DEVELOPER "Add the C++ tests and the `tidy` target" OFF)
option(TORCHLOT_NATIVE "Build only for this machine's instruction set and GPUs" ${TORCHLOT_DEVELOPER})

set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_INSTALL_MESSAGE NEVER)
# torch is loaded first, so the libraries need no path to it.
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(OpenMP REQUIRED)
include(cmake/InstalledTorch.cmake)
include(cmake/InstructionSets.cmake)

add_library(torchlot_settings INTERFACE)
target_include_directories(torchlot_settings INTERFACE ${PROJECT_SOURCE_DIR})
target_link_libraries(torchlot_settings INTERFACE installed_torch OpenMP::OpenMP_CXX)
target_compile_definitions(torchlot_settings INTERFACE ${isa_definitions})
target_compile_options(torchlot_settings INTERFACE
  -Wall -Wextra -Wno-missing-field-initializers -fno-semantic-interposition
  # GCC 12 reports these inside its own intrinsics and inside torch's headers.
  $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized -Wno-maybe-uninitialized>)

file(GLOB_RECURSE simd_sources CONFIGURE_DEPENDS csrc/*_simd.cpp)
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS csrc/*.cpp)
list(REMOVE_ITEM core_sources ${simd_sources})
file(GLOB_RECURSE clipping_sources CONFIGURE_DEPENDS torch_ext/clipping/*.cpp)
file(GLOB sampler_sources CONFIGURE_DEPENDS torch_ext/data/*.cpp)
list(FILTER sampler_sources EXCLUDE REGEX "/tensor_table[^/]*$")
file(GLOB operator_sources CONFIGURE_DEPENDS
  torch_ext/*.cpp torch_ext/ops/*.cpp torch_ext/data/tensor_table*.cpp)
list(FILTER operator_sources EXCLUDE REGEX "/bindings[^/]*$")

# Everything but the bindings. It needs no Python.
add_library(torchlot SHARED)
target_link_libraries(torchlot PUBLIC torchlot_settings)

# Compiles the sources as one translation unit. Parsing torch's headers and instantiating their
# templates takes far longer than the project's own code, and a precompiled header saves only the
# parsing. File-local names must therefore be unique within a component.
function(add_component name)
  add_library(torchlot_${name} OBJECT ${ARGN})
  target_link_libraries(torchlot_${name} PRIVATE torchlot_settings)
  set_target_properties(torchlot_${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  # GCC mistakes the included sources for headers, where anonymous namespaces would be suspect.
  target_compile_options(torchlot_${name} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  target_sources(torchlot PRIVATE $<TARGET_OBJECTS:torchlot_${name}>)
endfunction()
add_component(core ${core_sources})
add_component(operators ${operator_sources})
add_component(clipping ${clipping_sources})
add_component(samplers ${sampler_sources})
# These spend their run time in ATen and csrc/, so further optimization only slows the build.
target_compile_options(torchlot_clipping PRIVATE $<$<CONFIG:Release>:-O1>)
target_compile_options(torchlot_samplers PRIVATE $<$<CONFIG:Release>:-O1>)

add_for_each_instruction_set(torchlot ${simd_sources})
include(cmake/Cuda.cmake)

Python_add_library(_C MODULE WITH_SOABI torch_ext/bindings.cpp)
target_link_libraries(_C PRIVATE torchlot ${TORCH_PYTHON_LIBRARY})
target_compile_options(_C PRIVATE $<$<CONFIG:Release>:-O1>)
set_target_properties(_C PROPERTIES CXX_VISIBILITY_PRESET hidden INSTALL_RPATH "$ORIGIN")

file(CONFIGURE OUTPUT torch_version.txt CONTENT "${TORCH_VERSION}\n")
install(TARGETS torchlot _C LIBRARY DESTINATION .)
install(FILES ${PROJECT_BINARY_DIR}/torch_version.txt DESTINATION .)
include(cmake/Package.cmake)

if(TORCHLOT_DEVELOPER)
  include(cmake/Catch2.cmake)
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/shim)
  include(cmake/Tidy.cmake)
endif()
