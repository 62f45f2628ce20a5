#!/bin/bash
# Fails if code from these objects, which are compiled for AVX2 or AVX-512, could run on another CPU.
set -euo pipefail

symbols=$(nm --print-file-name --demangle --defined-only "$@")
# The static and dynamic linkers merge identically named functions, within the library and between libraries.
if grep -E ' [TW] ' <<<"$symbols" | grep -vE 'Isa\)[12]|::AVX(2|512)::'; then
  echo "These symbols omit their instruction set: add an Isa template parameter, or C10_ALWAYS_INLINE."
  exit 1
fi

code=$(objdump --disassemble --no-show-raw-insn "$@")
if sed -n '/<_GLOBAL__sub_I_.*>:$/,/^$/p' <<<"$code" | grep -P ':\s+[vk][a-z]'; then
  echo "These static initializers run on any CPU: make the *_simd.cpp file's globals constexpr."
  exit 1
fi
