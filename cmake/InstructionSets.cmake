# Sets `supported_isas` (those that this machine runs), `compiled_isas`, and `isa_definitions`, which
# the callers of dispatch_isa in csrc/kernels/cpu/isa.h need. The names are torch's.

set(supported_isas DEFAULT)
set(compiled_isas DEFAULT)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND compiled_isas AVX2 AVX512)
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -march=native -dM -E -xc++ /dev/null
    OUTPUT_VARIABLE native_macros ERROR_QUIET)
  if(native_macros MATCHES __AVX2__ AND native_macros MATCHES __FMA__)
    list(APPEND supported_isas AVX2)
  endif()
  # Every CPU with AVX512VL also has the BW and DQ extensions.
  if(native_macros MATCHES __AVX512VL__)
    list(APPEND supported_isas AVX512)
  endif()
endif()

set(isa_definitions)
if(TORCHLOT_NATIVE)
  list(GET supported_isas -1 compiled_isas)
  list(FIND supported_isas ${compiled_isas} isa_index)
  set(isa_definitions TORCHLOT_NATIVE_ISA=${isa_index})
endif()
message(STATUS "torchlot: CPU instruction sets: ${compiled_isas}")

# Compiles the given sources into `target` once for each of `compiled_isas`.
function(add_for_each_instruction_set target)
  set(flags_AVX2 -mavx2 -mfma -mf16c)
  set(flags_AVX512 ${flags_AVX2} -mavx512f -mavx512bw -mavx512vl -mavx512dq -mprefer-vector-width=512)

  # Without FMA contraction a seed gives identical bits on every CPU, so all ranks agree.
  set_source_files_properties(${PROJECT_SOURCE_DIR}/csrc/kernels/cpu/random_simd.cpp
    PROPERTIES COMPILE_OPTIONS "-ffp-contract=off;$<$<CXX_COMPILER_ID:GNU>:$<TARGET_PROPERTY:INTERLEAVING>>")
  # Noise generation has long dependency chains, which GCC interleaves only with these flags. AVX2
  # has too few registers to ignore register pressure.
  set(interleaving_AVX2 -fschedule-insns -fsched-pressure)
  set(interleaving_AVX512 -fschedule-insns)

  foreach(isa IN LISTS compiled_isas)
    add_library(${target}_${isa} OBJECT EXCLUDE_FROM_ALL ${ARGN})
    target_link_libraries(${target}_${isa} PRIVATE torchlot_settings)
    target_compile_definitions(${target}_${isa} PRIVATE CPU_CAPABILITY=${isa} CPU_CAPABILITY_${isa})
    target_compile_options(${target}_${isa} PRIVATE
      $<TARGET_PROPERTY:${target},COMPILE_OPTIONS> ${flags_${isa}} -ffp-contract=fast -fno-math-errno -fno-trapping-math
      # Silences the note that the vector ABI changed in GCC 4.6.
      $<$<CXX_COMPILER_ID:GNU>:-Wno-psabi>)
    set_target_properties(${target}_${isa} PROPERTIES INTERLEAVING "${interleaving_${isa}}")
    # The linker keeps the first definition of an inline function. As link libraries, these objects
    # follow the target's own, narrowest first, so no caller gets a definition for a wider set.
    target_link_libraries(${target} PRIVATE $<TARGET_OBJECTS:${target}_${isa}>)
  endforeach()
endfunction()
