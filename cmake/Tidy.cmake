# The `tidy` target runs clang-tidy on each source that has changed since it last passed.

find_program(CLANG_TIDY clang-tidy REQUIRED)

file(GLOB_RECURSE tidy_sources CONFIGURE_DEPENDS
  csrc/*.cpp torch_ext/*.cpp tests/*.cpp csrc/*.cu)
# This one file needs the real toolkit's headers. The kernels are checked against the shim's.
list(FILTER tidy_sources EXCLUDE REGEX /torch_ext/cuda/)

# The build's compile commands have GCC-only flags and unity sources, so clang-tidy gets its own.
set(include_dirs
  $<TARGET_PROPERTY:installed_torch,INTERFACE_INCLUDE_DIRECTORIES>
  $<TARGET_PROPERTY:Catch2::Catch2,INTERFACE_INCLUDE_DIRECTORIES>
  ${Python_INCLUDE_DIRS})
list(JOIN include_dirs "$<SEMICOLON>" include_dirs)
# clang-tidy would otherwise use the distribution's C++ standard library, which may lack C++23.
set(stdlib_flags ${CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES})
list(FILTER stdlib_flags INCLUDE REGEX "/c[+][+](/|$)")
list(TRANSFORM stdlib_flags PREPEND -isystem)
set(tidy_flags -nostdinc++ ${stdlib_flags}
  -xc++ -std=c++23 -Wall -Wextra -Wno-missing-field-initializers -Wno-unknown-pragmas
  -I${PROJECT_SOURCE_DIR} -I${PROJECT_SOURCE_DIR}/tests/shim
  "-isystem$<JOIN:${include_dirs},$<SEMICOLON>-isystem>"
  -DFMT_HEADER_ONLY -DFIXTURE_DIRECTORY=__FILE__ -DCPU_CAPABILITY=DEFAULT -DCPU_CAPABILITY_DEFAULT)

# Parsing torch's headers dominates here too, so each component is checked as one translation unit.
foreach(component IN ITEMS core operators clipping samplers)
  get_target_property(sources torchlot_${component} SOURCES)
  list(REMOVE_ITEM tidy_sources ${sources})
  list(TRANSFORM sources REPLACE ".+" "#include \"\\0\"  // NOLINT(bugprone-suspicious-include)\n")
  string(CONCAT includes ${sources})
  set(unity_source ${PROJECT_BINARY_DIR}/tidy/${component}.cpp)
  file(CONFIGURE OUTPUT ${unity_source} CONTENT "${includes}")
  list(PREPEND tidy_sources ${unity_source})
endforeach()

foreach(source IN LISTS tidy_sources)
  file(RELATIVE_PATH relative_source ${PROJECT_SOURCE_DIR} ${source})
  string(MAKE_C_IDENTIFIER ${relative_source} name)
  set(stamp ${PROJECT_BINARY_DIR}/tidy/${name})
  add_custom_command(
    OUTPUT ${stamp}
    COMMAND ${CMAKE_CXX_COMPILER} "${tidy_flags}" -MM -MT ${stamp} -MF ${stamp}.d ${source}
    COMMAND ${CLANG_TIDY} --quiet --config-file=.clang-tidy ${source} -- "${tidy_flags}"
    COMMAND ${CMAKE_COMMAND} -E touch ${stamp}
    DEPENDS ${source} .clang-tidy
    DEPFILE ${stamp}.d
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
    COMMENT "clang-tidy ${relative_source}"
    COMMAND_EXPAND_LISTS VERBATIM)
  list(APPEND stamps ${stamp})
endforeach()
add_custom_target(tidy DEPENDS ${stamps})
