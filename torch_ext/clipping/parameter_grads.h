#pragma once

#include <vector>

#include "torch_ext/clipping/example_grads.h"
#include "torch_ext/clipping/norms.h"

namespace torchlot::clipping {

// Each example's gradient of one parameter, over all of its uses.
class ParameterGrads {
 public:
  // Returns the number of uses so far.
  size_t add(ExampleGrads use);

  // Merges the uses, and adds their sum to `norms`. Only the first call has any effect.
  void finalize_norm(NormAccumulator& norms);

  // These are valid after `finalize_norm`. An unused parameter has no terms.
  [[nodiscard]] Terms terms() const { return terms_; }
  [[nodiscard]] bool has_form(ExampleGrads::Form form) const {
    return !terms_.empty() && terms_.front().form() == form;
  }

 private:
  std::vector<ExampleGrads> terms_;
  bool is_finalized_ = false;
};

}  // namespace torchlot::clipping
