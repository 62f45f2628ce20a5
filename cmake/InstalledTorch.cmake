# Defines `installed_torch`: the torch of the Python being built for, with the fmt and pybind11
# headers that it ships and was built with. find_package(Torch) would require a CUDA toolkit.

execute_process(
  COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_LIST_DIR}/find_torch.py
  OUTPUT_VARIABLE torch_root_and_version
  OUTPUT_STRIP_TRAILING_WHITESPACE
  COMMAND_ERROR_IS_FATAL ANY)
if(NOT torch_root_and_version)
  message(FATAL_ERROR "${Python_EXECUTABLE} has no torch: install torch 2.11 or later first")
endif()
list(POP_FRONT torch_root_and_version TORCH_ROOT TORCH_VERSION)
if(TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "torch ${TORCH_VERSION} is installed: upgrade it to 2.11 or later")
endif()

# Empty for a CPU-only torch.
file(STRINGS ${TORCH_ROOT}/version.py cuda_line REGEX "^cuda")
string(REGEX MATCH "[0-9]+[.][0-9]+" TORCH_CUDA_VERSION "${cuda_line}")

# Replacing torch at the same path must trigger a reconfiguration.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${TORCH_ROOT}/version.py)

function(get_torch_library variable name)
  set(${variable} ${TORCH_ROOT}/lib/lib${name}${CMAKE_SHARED_LIBRARY_SUFFIX} PARENT_SCOPE)
endfunction()
get_torch_library(c10_library c10)
get_torch_library(torch_cpu_library torch_cpu)
get_torch_library(TORCH_PYTHON_LIBRARY torch_python)

# conda keeps the libraries and headers in the environment's lib/ and include/, and symlinks the
# libraries into the package.
file(REAL_PATH ${c10_library} real_c10_library)
cmake_path(SET torch_headers NORMALIZE ${real_c10_library}/../../include)

add_library(installed_torch INTERFACE)
target_include_directories(installed_torch SYSTEM INTERFACE
  ${torch_headers} ${torch_headers}/torch/csrc/api/include)
target_compile_definitions(installed_torch INTERFACE
  _GLIBCXX_USE_CXX11_ABI=1 FMT_HEADER_ONLY)
target_link_options(installed_torch INTERFACE LINKER:-rpath-link,${TORCH_ROOT}/lib)
target_link_libraries(installed_torch INTERFACE ${torch_cpu_library} ${c10_library})
