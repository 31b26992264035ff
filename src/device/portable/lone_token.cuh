// A tile's only token, which the portable kernel quantizes while its first weights load.
#pragma once

#include "device/portable/tokens.cuh"
#include "device/quantize.cuh"

namespace quantern {

/// All threads call this, and a barrier publishes the codes and scales of these blocks.
__device__ __forceinline__ void quantize_lone_token(const PortableGemm& gemm,
                                                    const PortableTiling& tiling, int first_block,
                                                    int end_block) {
  const RowAccess<uint16_t, RowLayout::kAligned> reader(
      reinterpret_cast<uint16_t*>(const_cast<uint8_t*>(TileTokens::record(0).bytes)), 1, 0);
#pragma unroll 1
  for (int index = first_block * kChunksPerBlock + threadIdx.x;
       __any_sync(~0U, index < end_block * kChunksPerBlock); index += blockDim.x) {
    const int column = index * kChunk - gemm.first_token_byte();
    const int left = column < 0 ? 0 : gemm.tokens.width - column;
    const Chunk<uint16_t> bits{{reader.load(column, left), reader.load(column + kVector, left)}};
    const auto [codes, scale] = with_type(bits, gemm.tokens.dtype, [&](const auto& chunk) {
      return encode_chunk(chunk, max_over_lanes(peak_of<2>(chunk.vectors), kChunksPerBlock),
                          gemm.power_of_two);
    });
    if (index >= end_block * kChunksPerBlock) continue;
    shared_at<uint4>(shared_address(tiling.resident_at()))[index] = reinterpret_bits<uint4>(codes);
    if (index % kChunksPerBlock == 0)
      shared_at<float>(shared_address(tiling.resident_scales_at()))[index / kChunksPerBlock] =
          scale;
  }
}

}  // namespace quantern
