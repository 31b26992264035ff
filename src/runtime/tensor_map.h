// Tensor maps: the descriptions of global memory through which TMA copies.
#pragma once

#include <cuda.h>

#include "quantern/status.h"
#include "runtime/rows.h"

namespace quantern {

// A swizzled box is at most 128 bytes wide. A folded map has the axes (column in box, row, box), so
// one copy moves several boxes; that needs rows of whole boxes. The others have (column, row,
// nothing), which takes a copy for each box but masks partial ones.

/// How a GEMM operand is cut into boxes of 128 bytes. They arrive in shared memory as
/// [block][row][128], swizzled.
struct OperandBoxes {
  int rows;  ///< Of the whole operand.
  int box_rows;
  int blocks;  ///< The boxes that one transfer moves.
  /// Where the short last box starts, if it has a map of its own. TMA takes about 7 ns to fill a
  /// missing row with zeros, several times what it takes to load one.
  int edge_row;
  int k_offset;
  int block_bytes;  ///< Of a row. A box takes one part of these.
  bool folded;
};

struct OperandMaps {
  CUtensorMap full;
  CUtensorMap edge;  ///< Never folded.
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

/// One dimension of a map, innermost first.
struct Axis {
  int extent;
  int box;
  int64_t stride_bytes = 0;
};

/// For up to four axes. Boxes are swizzled if `swizzles`, where they are 32, 64 or 128 bytes wide.
Status encode_map(void* data, int element_bytes, std::initializer_list<Axis> axes, CUtensorMap& map,
                  bool swizzles = true);

/// Boxes start `lead` rows before multiples of `box_rows`, and a transfer moves `blocks` of them.
OperandBoxes operand_boxes(const Rows& rows, int box_rows, int lead, int blocks, int k_offset);

/// Requires evenly spaced, vectorizable rows.
Status encode_operand_maps(const Rows& rows, const OperandBoxes& boxes, OperandMaps& maps);

/// For boxes of `box_rows` x `box_bytes`. They are swizzled if `swizzles`, where box_bytes is 32,
/// 64 or 128. Requires evenly spaced, vectorizable rows.
Status encode_plain_map(const Rows& rows, int box_rows, int box_bytes, bool swizzles,
                        CUtensorMap& map);

/// For the whole K blocks of 16-bit rows, which arrive as [part][block][row][128 bytes], swizzled.
Status encode_parted_map(const Rows& rows, int box_rows, int blocks, CUtensorMap& map);

Status encode_output_map(Matrix<uint16_t> values, int rows, int columns, Boxes boxes,
                         OutputMap& output);

}  // namespace quantern
