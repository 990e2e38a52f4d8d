// Each sequence is summed by as many threads as its length calls for, though the host never sees the lengths:
//
//   short   a team of threads, sized for the mean length; a block holds several teams
//   medium  the whole block that holds its team
//   long    a block for each chunk of rows that it touches; a second kernel adds up their partial sums
//
// A long sequence is longer than a chunk, so a chunk touches at most two: a head that began earlier, and a tail that
// begins here and goes on.
#include "common/cuda/loops.cuh"
#include "common/cuda/offsets.cuh"

namespace ort_ops {
namespace cuda {
namespace {

constexpr int kSegmentThreads = 128;
constexpr int kSegmentSlots = 4;
constexpr int kFinishThreads = 256, kFinishWidth = 1024;
constexpr int kMeanSteps = 8;  // for a team, on a sequence of the mean length
constexpr int kMostTeamSteps = 32;
constexpr int kChunkSteps = 32;
constexpr int kFewestChunkRows = 128;  // keeps the partial sums to a few percent of the input

// A team reads [rows, tile width] at each step, a pack for each thread.
struct Teams {
  Teams(int rows, int tile_width, int pack_size, int most_teams)
      : rows(rows),
        threads(ceil_div(rows * tile_width, pack_size)),
        count(lesser(kSegmentThreads / threads.value(), most_teams)),
        fold(kSegmentThreads, count, rows, tile_width, 1, threads.value() * pack_size) {}

  int rows;
  Divisor<int> threads;
  int count;
  Fold fold;
};

// The long sequence that a chunk has the head of. If there is none, `chunks` is 0.
struct Head {
  int64_t sequence;
  int first_chunk, chunks;
};

template <class T>
struct SegmentSumPlan {
  Segments segments;
  const T* rows;
  T* out;
  Divisor<int> tiles, tile_width;
  Teams small_teams, whole_block;
  Divisor<int64_t> chunk_rows;
  int paired_blocks;
  bool more_chunk_blocks, direct_stores;
  // The partial sums before and after each boundary between chunks, as [chunks - 1, width].
  Wide<T>*tails, *heads;
  Head* head_of_chunk;
};

template <class T, bool kAligned>
class SegmentSummer {
  using A = Wide<T>;
  static constexpr int kSize = kPackSize<T>;

 public:
  __device__ SegmentSummer(const SegmentSumPlan<T>& plan, int tile, A* shared)
      : plan_(plan),
        segments_(plan.segments),
        first_column_(int64_t{tile} * plan.tile_width.value()),
        columns_(lesser(plan.tile_width.value(), segments_.width - first_column_)),
        shared_(shared) {}

  // Writes the sums of short sequences, and NaN for the others. Returns whether this thread has a medium one.
  __device__ bool sum_short(int64_t first_sequence) const {
    const Teams& teams = plan_.small_teams;
    const int sequences = lesser(teams.count, segments_.count - first_sequence);
    int team = threadIdx.x;
    const int member = teams.threads.split(team);
    A totals[kSize] = {};
    bool is_medium = false;
    if (team < sequences) {
      const int64_t begin = segments_.offsets[first_sequence + team],
                    end = segments_.offsets[first_sequence + team + 1];
      const bool valid = has_valid_ends(segments_) & in_bounds(begin, end);
      is_medium = valid && has_medium_length(end - begin);
      if (valid && !is_medium && !is_long(end - begin)) {
        add_rows(teams, member, begin, end, totals);
      } else {
#pragma unroll
        for (A& total : totals) total = not_a_number<A>();
      }
    }
    T* out = plan_.out + first_sequence * segments_.width + first_column_;
    if (kAligned && plan_.direct_stores) {
      if (team < sequences && member * kSize < columns_) {
        Pack<T>::rounded(totals).store(out + team * segments_.width + member * kSize);
      }
    } else {
      fold(teams, sequences, totals, Sums<T>{out});
    }
    return is_medium;
  }

  __device__ void sum_as_block(int64_t begin, int64_t end, Sums<T> row) const {
    A totals[kSize] = {};
    if (threadIdx.x < plan_.whole_block.threads.value()) add_rows(plan_.whole_block, threadIdx.x, begin, end, totals);
    __syncthreads();
    fold(plan_.whole_block, 1, totals, row);
  }

  __device__ bool in_bounds(int64_t begin, int64_t end) const {
    return 0 <= begin && begin <= end && end <= segments_.rows;
  }
  __device__ bool is_long(int64_t length) const { return length > plan_.chunk_rows.value(); }
  __device__ bool has_medium_length(int64_t length) const {
    return length > plan_.small_teams.rows * kMostTeamSteps && !is_long(length);
  }
  __device__ int64_t start_of_row(int64_t row) const { return row * segments_.width + first_column_; }

 private:
  // Where the tile spans whole rows, a pack runs on into the next row; otherwise what it picks up there goes unused.
  __device__ void add_rows(const Teams& teams, int member, int64_t begin, int64_t end, A (&totals)[kSize]) const {
    int row = member * kSize;
    const int column = plan_.tile_width.split(row);
    if (column >= columns_) return;
    const int64_t stride = teams.rows * segments_.width, limit = end * segments_.width;
#pragma unroll 1
    for (int64_t first = start_of_row(begin + row) + column; first < limit; first += kSegmentSlots * stride) {
      Window<T> windows[kSegmentSlots] = {};
#pragma unroll
      for (int slot = 0; slot < kSegmentSlots; ++slot) {
        const int64_t index = first + slot * stride;
        if (index >= limit) continue;
        if constexpr (kAligned) {
          windows[slot].low = Pack<T>::load(plan_.rows + index);
        } else {
          windows[slot] = Window<T>::load(plan_.rows, index, segments_.rows * segments_.width);
        }
      }
#pragma unroll
      for (int slot = 0; slot < kSegmentSlots; ++slot) {
        const Pack<T> pack = kAligned ? windows[slot].low : windows[slot].cut();
        const int available = kAligned ? kSize : lesser(greater(limit - (first + slot * stride), 0), kSize);
#pragma unroll
        for (int i = 0; i < kSize; ++i) {
          if (i < available) totals[i] += widen(pack.get(i));
        }
      }
    }
  }

  __device__ void fold(const Teams& teams, int sequences, const A (&totals)[kSize], Sums<T> first_row) const {
#pragma unroll
    for (int i = 0; i < kSize; ++i) shared_[padded(threadIdx.x * kSize) + i] = totals[i];
    __syncthreads();
    const int width = plan_.tile_width.value();
    teams.fold(shared_, sequences * width, width, 1, [&](int team, int column, A total) {
      if (column < columns_) first_row.set(team * segments_.width + column, total);
    });
  }

  const SegmentSumPlan<T>& plan_;
  const Segments& segments_;
  int64_t first_column_;
  int columns_;
  A* shared_;
};

template <class T, bool kAligned>
__global__ void __launch_bounds__(kSegmentThreads) sum_segments_kernel(SegmentSumPlan<T> plan) {
  __shared__ Wide<T> shared[padded(kSegmentThreads * kPackSize<T>)];
  const Segments& segments = plan.segments;
  // The two kinds of block alternate, so that memory stays busy while the blocks for chunks search.
  const bool paired = blockIdx.x < 2 * plan.paired_blocks;
  const bool for_chunk = paired ? blockIdx.x % 2 == 0 : plan.more_chunk_blocks;
  int number = paired ? blockIdx.x / 2 : blockIdx.x - plan.paired_blocks;
  const int tile = plan.tiles.split(number);
  const SegmentSummer<T, kAligned> summer(plan, tile, shared);

  const int64_t first_sequence = int64_t{number} * plan.small_teams.count;
  const int64_t chunk_begin = number * plan.chunk_rows.value();
  const int64_t chunk_end = lesser(chunk_begin + plan.chunk_rows.value(), segments.rows);
  if (!for_chunk && !__syncthreads_or(summer.sum_short(first_sequence))) return;

  // What is left is work for the whole block: a chunk's head and tail, or the medium sequences.
  const int jobs = for_chunk ? 2 : lesser(plan.small_teams.count, segments.count - first_sequence);
#pragma unroll 1
  for (int job = 0; job < jobs; ++job) {
    const int64_t row = job == 0 ? chunk_begin : chunk_end - 1;
    const int64_t sequence = for_chunk ? find_sequence_as_warp(segments, row) : first_sequence + job;
    int64_t begin = segments.offsets[sequence], end = segments.offsets[sequence + 1];
    bool wanted = has_valid_ends(segments) & summer.in_bounds(begin, end);
    Sums<T> sums{plan.out + summer.start_of_row(sequence)};
    if (for_chunk) {
      wanted =
          wanted && summer.is_long(end - begin) && begin <= row && row < end && (begin < chunk_begin) == (job == 0);
      if (job == 0 && tile == 0 && threadIdx.x == 0) {
        const int first = wanted ? plan.chunk_rows.quotient(begin) : 0;
        const int chunks = wanted ? plan.chunk_rows.quotient(end - 1) - first + 1 : 0;
        plan.head_of_chunk[number] = {sequence, first, chunks};
      }
      sums.wide = job == 0 ? plan.heads + summer.start_of_row(number - 1) : plan.tails + summer.start_of_row(number);
      begin = greater(begin, chunk_begin), end = lesser(end, chunk_end);
    } else {
      wanted = wanted && summer.has_medium_length(end - begin);
    }
    if (wanted) summer.sum_as_block(begin, end, sums);
  }
}

// Every chunk with a head of a sequence takes a share of its columns, so a longer sequence gets more blocks.
template <class T>
__global__ void __launch_bounds__(kFinishThreads) finish_long_sequences(SegmentSumPlan<T> plan, Divisor<int> tiles) {
  constexpr int kSectorColumns = 32 / sizeof(Wide<T>);
  int chunk = blockIdx.x;
  const int64_t width = plan.segments.width, first_column = int64_t{tiles.split(chunk)} * kFinishWidth;
  const Head head = plan.head_of_chunk[chunk];
  if (head.chunks == 0) return;
  const int columns = lesser(kFinishWidth, width - first_column), helpers = head.chunks - 1;
  const int share = greater(ceil_div(columns, helpers), lesser(columns, kSectorColumns));
  const int lanes_log2 = ceil_log2(lesser(share, kFinishThreads));
  const int lane = threadIdx.x & ((1 << lanes_log2) - 1), row = threadIdx.x >> lanes_log2;
  const int64_t first_partial = head.first_chunk * width + first_column;

#pragma unroll 1
  for (int64_t first = int64_t{chunk - head.first_chunk - 1} << lanes_log2; first < columns;
       first += int64_t{helpers} << lanes_log2) {
    const int column = first + lane;
    Wide<T> total = 0;
    if (column < columns) {
      if (row == 0) total = plan.tails[first_partial + column];
      total += strided_sum(plan.heads + first_partial + column, width, row, kFinishThreads >> lanes_log2, helpers);
    }
    total = column_sum<kFinishThreads>(total, lanes_log2);
    if (row == 0 && column < columns) plan.out[head.sequence * width + first_column + column] = narrow<T>(total);
  }
}

}  // namespace
}  // namespace cuda

template <class T>
void sum_segments(Cuda& call, const Segments& segments, const T* rows, T* out) {
  using namespace cuda;
  constexpr int kSize = kPackSize<T>, kCapacity = kSegmentThreads * kSize;
  const int64_t width = segments.width, tiles = ceil_div(width, kCapacity);
  const int tile_width = tiles == 1 ? width : ceil_div(width, tiles * kSize) * kSize;
  const int most_rows = kCapacity / tile_width;
  // As many rows as the team's threads have room for.
  const int64_t wanted_rows = lesser(greater(ceil_div(segments.rows, segments.count * kMeanSteps), 1), most_rows);
  const int team_rows = ceil_div(wanted_rows * tile_width, kSize) * kSize / tile_width;
  const Teams small_teams(team_rows, tile_width, kSize, kSegmentThreads), whole_block(most_rows, tile_width, kSize, 1);

  const int64_t chunk_rows = greater(most_rows * kChunkSteps, kFewestChunkRows);
  const int64_t chunks = segments.rows > chunk_rows ? ceil_div(segments.rows, chunk_rows) : 0;
  const int64_t chunk_blocks = chunks * tiles, team_blocks = ceil_div(segments.count, small_teams.count) * tiles;
  const int64_t partial_size = greater(chunks - 1, 0) * width;
  const bool aligned = is_aligned(rows) && width % kSize == 0;
  const SegmentSumPlan<T> plan{segments,
                               rows,
                               out,
                               tiles,
                               tile_width,
                               small_teams,
                               whole_block,
                               chunk_rows,
                               static_cast<int>(lesser(chunk_blocks, team_blocks)),
                               chunk_blocks > team_blocks,
                               team_rows == 1 && is_aligned(out),
                               call.scratch<Wide<T>>(partial_size),
                               call.scratch<Wide<T>>(partial_size),
                               call.scratch<Head>(chunks)};
  call.launch(aligned ? sum_segments_kernel<T, true> : sum_segments_kernel<T, false>, chunk_blocks + team_blocks,
              kSegmentThreads, plan);
  const int64_t finish_tiles = ceil_div(width, kFinishWidth);
  if (chunks > 0) call.launch(finish_long_sequences<T>, chunks * finish_tiles, kFinishThreads, plan, finish_tiles);
}

#define INSTANTIATE(T) template void sum_segments(Cuda&, const Segments&, const T*, T*);
ORT_OPS_FOR_EACH_FLOAT(INSTANTIATE)

}  // namespace ort_ops
