#pragma once

#include <c10/util/Exception.h>
#include <fmt/format.h>

#include <utility>

namespace torchlot {

// Throws c10::ValueError, a ValueError in Python, unless `condition` is true. `args` are always
// evaluated.
template <typename... Args>
void check_argument(bool condition, fmt::format_string<Args...> message, Args&&... args) {
  if (!condition) {
    C10_THROW_ERROR(ValueError, fmt::format(message, std::forward<Args>(args)...));
  }
}

}  // namespace torchlot
