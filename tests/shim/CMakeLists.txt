# The real CUDA sources, compiled as C++ against this directory's cuda_runtime.h.
file(GLOB kernel_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/csrc/kernels/cuda/*.cu)
set_source_files_properties(${kernel_sources} PROPERTIES LANGUAGE CXX)

add_library(torchlot_shim MODULE EXCLUDE_FROM_ALL ${kernel_sources} backend.cpp fibers.cpp)
target_include_directories(torchlot_shim PRIVATE .)
target_link_libraries(torchlot_shim PRIVATE torchlot)
target_compile_options(torchlot_shim PRIVATE -O1 -ffp-contract=off -Wno-unknown-pragmas)
# libtorchlot may hold the same kernels, compiled for the device.
set_target_properties(torchlot_shim PROPERTIES CXX_VISIBILITY_PRESET hidden)
