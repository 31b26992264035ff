// What the architecture has that device code is being compiled for.
#pragma once

namespace quantern {

#ifdef __CUDA_ARCH__
inline constexpr int kArchitecture = __CUDA_ARCH__ / 10;
#else
inline constexpr int kArchitecture = 90;
#endif

inline constexpr bool kHasFp8 = kArchitecture >= 89;
inline constexpr bool kHasClusters = kArchitecture >= 90;

}  // namespace quantern
