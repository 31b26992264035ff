#pragma once

#include "device/gemm/decode_params.cuh"

namespace quantern {

struct BlockFp8DecodeParams : DecodeParams {
  WeightPrefetch prefetch;
  CacheHint weight_hint;
  OperandBoxes weight_boxes;
  OperandBoxes token_boxes;
  int n_offset;
  bool power_of_two_scales;
  BlockScales weight_scales;
  BlockScales token_scales;
  Rows x;  ///< Of a kernel that quantizes.
  OperandMaps weight_maps;
  OperandMaps token_maps;
};

}  // namespace quantern
