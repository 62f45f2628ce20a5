#pragma once

#include <stdexcept>

namespace torchlot {

// Continuing would violate the privacy guarantee.
class PrivacyError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The autograd graph cannot separate the examples of this batch. Never thrown for a batch of one.
class InseparableError : public PrivacyError {
 public:
  using PrivacyError::PrivacyError;
};

}  // namespace torchlot
