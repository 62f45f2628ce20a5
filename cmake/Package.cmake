# Installs what find_package(torchlot) needs: torchlot.h, what it includes, and the configuration.

set(public_headers
  csrc/elementary.h
  csrc/random/chacha.h
  csrc/random/keys.h
  csrc/sampling/batch_generator.h
  csrc/sampling/streams.h
  torch_ext/clipping/clipped_grad.h
  torch_ext/clipping/privacy_error.h
  torch_ext/data/masked_dataset.h
  torch_ext/data/samplers.h
  torch_ext/noise.h
  torch_ext/ops/ops.h)
# The headers keep their relative paths, which resolve against the directory of torchlot.h.
foreach(header IN LISTS public_headers)
  cmake_path(GET header PARENT_PATH directory)
  install(FILES ${header} DESTINATION include/torchlot/${directory})
endforeach()
install(FILES include/torchlot/torchlot.h DESTINATION include/torchlot)

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
include(CMakePackageConfigHelpers)
write_basic_package_version_file(torchlotConfigVersion.cmake
  VERSION ${version} COMPATIBILITY SameMinorVersion)
configure_file(cmake/torchlotConfig.cmake.in torchlotConfig.cmake @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/torchlotConfig.cmake ${PROJECT_BINARY_DIR}/torchlotConfigVersion.cmake
  DESTINATION share/cmake/torchlot)
