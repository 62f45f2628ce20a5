#include "csrc/random/chacha.h"

#include <fmt/format.h>

#include <set>
#include <string>

#include "csrc/random/keys.h"
#include "tests/cpp/catch.h"

namespace torchlot {
namespace {

std::string format_keystream(const Block& block) {
  std::string hex;
  for (const uint32_t word : block) {
    for (int shift = 0; shift < 32; shift += 8) {
      hex += fmt::format("{:02x}", (word >> shift) & 0xffU);
    }
  }
  return hex;
}

// TC1 of draft-strombergson-chacha-test-vectors-01: a 256-bit key and a nonce of zeros.
TEST_CASE("ChaCha with 12 rounds gives the published keystream") {
  STATIC_REQUIRE(kChaChaRounds == 12);
  CHECK(format_keystream(chacha_block({}, 0, 0)) ==
        "9bf49a6a0755f953811fce125f2683d50429c3bb49e074147e0089a52eae155f"
        "0564f879d27ae3c02ce82834acfa8c793a629f2ca0de6919610be82f411326be");
  CHECK(format_keystream(chacha_block({}, 0, 1)) ==
        "0bd58841203e74fe86fc71338ce0173dc628ebb719bdcbcc151585214cc089b4"
        "42258dcda14cf111c602b8971b8cc843e91e46ca905151c02744a6b017e69316");
}

// Section 2.3.2 of RFC 8439, whose 96-bit nonce starts in the high half of our counter.
TEST_CASE("ChaCha lays out key, counter and nonce as published") {
  const Key key{0x03020100, 0x07060504, 0x0b0a0908, 0x0f0e0d0c,
                0x13121110, 0x17161514, 0x1b1a1918, 0x1f1e1d1c};
  CHECK(format_keystream(chacha_block<20>(key, 0x4a000000, 0x0900000000000001)) ==
        "10f1e7e4d13b5915500fdd1fa32071c4c7d1f4c733c068030422aa9ac3d46c4e"
        "d2826446079faa0914c2d705d98b02a2b5129cd1de164eb9cbd083e8a2503c4e");
}

TEST_CASE("keys differ by purpose, by index and by call") {
  const Key parent{1};
  NoiseKeySequence seeded(parent);
  NoiseKeySequence unseeded(std::nullopt);
  const std::set<Key> keys{parent,
                           derive_key(parent, Purpose::kSampling, 0),
                           derive_key(parent, Purpose::kSampling, 1),
                           derive_key(parent, Purpose::kTruncation, 0),
                           seeded.generate_key(),
                           seeded.generate_key(),
                           unseeded.generate_key(),
                           unseeded.generate_key()};
  CHECK(keys.size() == 8);
}

TEST_CASE("seeded noise keys advance and never rewind") {
  NoiseKeySequence keys(Key{1});
  keys.skip_to(5);
  keys.skip_to(2);
  CHECK(keys.generate_key() == derive_key(Key{1}, Purpose::kNoise, 5));
}

}  // namespace
}  // namespace torchlot
