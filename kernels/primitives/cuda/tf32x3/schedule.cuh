// How a product is cut into pieces, which one block on each processor takes in turns.
#pragma once

#include "primitives/cuda/divisor.cuh"

namespace ort_ops::cuda::tf32x3 {

// Each group of four warps takes 64 rows of a tile. With narrow tiles, the registers allow a third.
ORT_OPS_HOST_DEVICE constexpr int groups_for(int tile_columns) { return tile_columns == 64 ? 3 : 2; }

struct Piece {
  int top, left, first_layer, end_layer;
};

// The tiles that would leave processors idle in the last round are cut along the depth, and their parts added later.
struct Schedule {
  int tile_rows, tile_columns, first_layer, layers;
  Divisor<int> across, cut_tiles;
  int whole_tiles, parts, part_layers, pieces;
  double clocks;  // an estimate

  Schedule(int rows, int columns, int layers, int processors, int tile_columns, int wanted_parts)
      : tile_rows(64 * groups_for(tile_columns)),
        tile_columns(tile_columns),
        first_layer(0),
        layers(layers),
        across(ceil_div(columns, tile_columns)),
        part_layers(ceil_div(layers, wanted_parts)) {
    constexpr double kTurnClocks = 270, kPieceClocks = 1500, kLaunchClocks = 5000, kPartClocks = 40,
                     kElementsAClock = 300;
    const int tiles = ceil_div(rows, tile_rows) * across.value(), rest = tiles % processors;
    parts = ceil_div(layers, part_layers);
    whole_tiles = parts > 1 ? tiles - rest : tiles;
    cut_tiles = greater(tiles - whole_tiles, 1);
    const int cut_pieces = (tiles - whole_tiles) * parts;
    pieces = whole_tiles + cut_pieces;
    const double elements = tile_rows * tile_columns,
                 layer_clocks = elements * 3 / 32 + groups_for(tile_columns) * kTurnClocks;
    clocks = ceil_div(whole_tiles, processors) * (layers * layer_clocks + kPieceClocks) +
             ceil_div(cut_pieces, processors) * (part_layers * layer_clocks + kPieceClocks);
    if (cut_pieces) clocks += kLaunchClocks + parts * kPartClocks + cut_pieces * elements / kElementsAClock;
  }

  static Schedule fastest(int rows, int columns, int layers, int processors) {
    Schedule best(rows, columns, layers, processors, 128, 1);
    for (const int tile_columns : {128, 96, 64}) {
      for (int parts = 1; parts <= lesser(layers, processors); ++parts) {
        const Schedule other(rows, columns, layers, processors, tile_columns, parts);
        if (other.cut_pieces() > 4 * processors) break;
        if (other.clocks < best.clocks) best = other;
      }
    }
    return best;
  }

  int cut_pieces() const { return pieces - whole_tiles; }

  // Blocks that run together share their layers, and so find each other's operands in the cache.
  __device__ Piece piece(int index) const {
    int tile = index, first = 0, end = layers;
    if (index >= whole_tiles) {
      int part = index - whole_tiles;
      tile = whole_tiles + cut_tiles.split(part);
      first = part * part_layers, end = lesser(first + part_layers, layers);
    }
    const int left = across.split(tile) * tile_columns;
    return {tile * tile_rows, left, first_layer + first, first_layer + end};
  }
};

}  // namespace ort_ops::cuda::tf32x3
