file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *.cpp)
# These need the whole library, so the sanitized tests omit them.
set(library_cases ${CMAKE_CURRENT_SOURCE_DIR}/data/library_test.cpp)
list(REMOVE_ITEM test_sources ${library_cases})
add_library(test_cases OBJECT EXCLUDE_FROM_ALL ${test_sources})
target_link_libraries(test_cases PUBLIC torchlot_settings Catch2::Catch2)
target_compile_options(test_cases PRIVATE -O0)

add_executable(torchlot_tests EXCLUDE_FROM_ALL ${library_cases})
target_compile_options(torchlot_tests PRIVATE -O0)
target_link_libraries(torchlot_tests PRIVATE test_cases torchlot)
target_compile_definitions(torchlot_tests PRIVATE FIXTURE_DIRECTORY="${CMAKE_CURRENT_SOURCE_DIR}/data")
set_target_properties(torchlot_tests PROPERTIES INSTALL_RPATH ${PROJECT_BINARY_DIR})

# The same cases, on a copy of csrc/ that is built with the sanitizers.
set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
add_executable(torchlot_sanitized_tests EXCLUDE_FROM_ALL ${core_sources})
target_link_libraries(torchlot_sanitized_tests PRIVATE test_cases)
target_compile_options(torchlot_sanitized_tests PRIVATE -O0 ${sanitizers})
set_target_properties(torchlot_sanitized_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_options(torchlot_sanitized_tests PRIVATE ${sanitizers})
add_for_each_instruction_set(torchlot_sanitized_tests ${simd_sources})

# Once for each instruction set that is both compiled and supported.
enable_testing()
foreach(isa IN LISTS supported_isas)
  if(NOT isa IN_LIST compiled_isas)
    continue()
  endif()
  string(TOLOWER ${isa} capability)
  add_test(NAME ${capability} COMMAND torchlot_tests)
  add_test(NAME ${capability}_sanitized COMMAND torchlot_sanitized_tests)
  # torch keeps its singletons until the process ends, which would be reported as leaks.
  set_tests_properties(${capability} ${capability}_sanitized PROPERTIES
    ENVIRONMENT "ATEN_CPU_CAPABILITY=${capability};ASAN_OPTIONS=detect_leaks=0"
    ENVIRONMENT_MODIFICATION LD_LIBRARY_PATH=path_list_prepend:${TORCH_ROOT}/lib)
endforeach()

# Without optimization nothing is inlined, and only the link order separates the instruction sets.
if(TARGET torchlot_AVX2 AND TARGET torchlot_AVX512 AND CMAKE_BUILD_TYPE STREQUAL Release)
  add_test(NAME wide_objects COMMAND_EXPAND_LISTS
    COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/check_wide_objects.sh
      $<TARGET_OBJECTS:torchlot_AVX2> $<TARGET_OBJECTS:torchlot_AVX512>)
endif()
