#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <random>

#include "numerics/divisor.h"
#include "numerics/formats.h"

namespace quantern {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

/// Every value survives a round trip, and each tie between neighbours goes to the even code.
template <class Format>
void expect_nearest_even(uint32_t largest_finite, uint32_t sign) {
  for (uint32_t code = 0; code < largest_finite; ++code) {
    const float low = Format::decode(code);
    const float high = Format::decode(code + 1);
    const float tie = low + (high - low) / 2;
    ASSERT_LT(low, high);
    ASSERT_EQ(Format::encode(low), code);
    ASSERT_EQ(Format::encode(-low), code | sign);
    ASSERT_EQ(Format::encode(std::nextafter(tie, 0.0F)), code);
    ASSERT_EQ(Format::encode(tie), code + code % 2);
    ASSERT_EQ(Format::encode(std::nextafter(tie, kInfinity)), code + 1);
  }
}

TEST(Formats, RoundToNearestEven) {
  expect_nearest_even<Float8E4M3>(0x7E, 0x80);
  expect_nearest_even<Float16>(0x7BFF, 0x8000);
  expect_nearest_even<BFloat16>(0x7F7F, 0x8000);
}

TEST(Formats, HaveTheirRanges) {
  EXPECT_EQ(Float8E4M3::decode(0x7E), 448.0F);
  EXPECT_EQ(Float8E4M3::decode(0x01), 0x1p-9F);
  EXPECT_EQ(Float16::decode(0x7BFF), 65504.0F);
  EXPECT_EQ(Float16::decode(0x0001), 0x1p-24F);
  EXPECT_EQ(BFloat16::decode(0x3F80), 1.0F);
}

TEST(Formats, OverflowSaturatesOnlyInFp8) {
  EXPECT_EQ(Float8E4M3::encode(-kInfinity), 0xFE);
  EXPECT_EQ(Float8E4M3::encode(std::nanf("")), 0x7F);
  EXPECT_TRUE(std::isnan(Float8E4M3::decode(0xFF)));
  EXPECT_EQ(Float16::decode(Float16::encode(65520.0F)), kInfinity);
  EXPECT_TRUE(std::isnan(BFloat16::decode(BFloat16::encode(std::nanf("")))));
}

TEST(Divisor, IsExactForEveryDividendSize) {
  constexpr int kLargest = std::numeric_limits<int>::max();
  std::mt19937 random(0);
  for (int trial = 0; trial < 100000; ++trial) {
    const int divisor = std::max(static_cast<int>(random() >> (1 + trial % 31)), 1);
    const int multiple = kLargest / divisor * divisor;
    for (const int dividend : {0, divisor - 1, divisor, multiple - 1, multiple, kLargest}) {
      ASSERT_EQ(Divisor(divisor).divide(dividend), dividend / divisor) << divisor;
    }
  }
}

}  // namespace
}  // namespace quantern
