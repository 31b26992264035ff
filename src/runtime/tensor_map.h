// Tensor maps: the descriptions of global memory through which TMA copies.
#pragma once

#include <cuda.h>

#include "quantern/status.h"
#include "runtime/rows.h"

namespace quantern {

// A swizzled box is at most 128 bytes wide. A folded map has the axes (column in box, row, box), so
// one copy moves several boxes; that needs rows of whole boxes. The others have (column, row,
// nothing), which takes a copy for each box but masks partial ones.

/// A GEMM operand of 8-bit rows, which arrives in shared memory as [block][row][128], swizzled.
struct OperandMap {
  CUtensorMap map;
  bool folded;
  int box_rows;
  int k_offset;
};

/// 16-bit outputs, which leave shared memory as [box][row][column], swizzled.
struct OutputMap {
  CUtensorMap map;
  bool folded;
  bool usable;  ///< If not, plain stores take TMA's place.
};

/// What one transfer moves: `count` boxes side by side.
struct Boxes {
  int rows;
  int columns;
  int count;
};

/// Requires evenly spaced, vectorizable rows.
Status encode_operand_map(const Rows& rows, int box_rows, int blocks, int k_offset,
                          OperandMap& operand);

Status encode_output_map(Matrix<uint16_t> values, int rows, int columns, Boxes boxes,
                         OutputMap& output);

}  // namespace quantern
