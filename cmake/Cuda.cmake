# Adds the CUDA kernels to `torchlot`, unless CudaToolchain.cmake reports a reason not to.

include(${CMAKE_CURRENT_LIST_DIR}/CudaToolchain.cmake)
if(NOT cuda_enabled)
  return()
endif()

# enable_language ignores later changes to these, so reconfiguring must validate the same ones.
set(CMAKE_CUDA_COMPILER ${CMAKE_CUDA_COMPILER} CACHE FILEPATH "nvcc")
set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CUDA_HOST_COMPILER} CACHE FILEPATH "nvcc's host compiler")
# nvcc 13.0 does not support C++23.
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)
get_torch_library(c10_cuda_library c10_cuda)

file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/kernels/cuda/*.cu)
add_library(torchlot_cuda OBJECT ${cuda_sources})
target_include_directories(torchlot_cuda PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(torchlot_cuda PRIVATE installed_torch)
# Diagnostic 1675 is for the unroll pragmas that are meant for the host compiler.
target_compile_options(torchlot_cuda PRIVATE
  --expt-relaxed-constexpr --Werror=cross-execution-space-call --diag-suppress=1675)
# Noise must be bitwise identical to the CPU's. Float division and square roots may be approximate:
# within the error bound in noise_math.h, the grid cell is the one that double arithmetic gives.
set_source_files_properties(csrc/kernels/cuda/noise.cu
  PROPERTIES COMPILE_OPTIONS "--fmad=false;--prec-div=false;--prec-sqrt=false")

target_sources(torchlot PRIVATE torch_ext/cuda/backend.cpp $<TARGET_OBJECTS:torchlot_cuda>)
target_link_libraries(torchlot PRIVATE ${c10_cuda_library} CUDA::cudart_static)
