// Each sequence is summed by as many threads as its length calls for, though the host never sees the lengths:
//
//   short   a team of threads, sized for the mean length; a block holds several teams
//   medium  the whole block that holds its team
//   long    a block for each chunk of rows that it touches; a second kernel adds up their partial sums
//
// A long sequence is longer than a chunk, so a chunk touches at most two: a head that began earlier, and a tail that
// begins here and goes on.
#include <numeric>

#include "primitives/cuda/loops.cuh"
#include "primitives/cuda/offsets.cuh"
#include "primitives/cuda/segment_summer.cuh"

namespace ort_ops {
namespace cuda {
namespace {

constexpr int kFinishThreads = 128, kFinishWidth = 512;
constexpr int kMeanSteps = 8;  // for a team, on a sequence of the mean length
constexpr int kMostTeamSteps = 64;
constexpr int kChunkSteps = 96;
constexpr int kFewestChunkRows = 128;  // keeps the partial sums to a few percent of the input

// The long sequence that a chunk has the head of. If there is none, `chunks` is 0.
struct alignas(16) Head {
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
  int longest_short;
  int paired_blocks;
  bool more_chunk_blocks, store_packs;
  // The partial sums before and after each boundary between chunks, as [chunks - 1, width].
  Wide<T>*tails, *heads;
  Head* head_of_chunk;
};

struct Sequence {
  int64_t begin;
  uint64_t length;  // of a sequence with bad offsets, 0
  bool valid;

  __device__ Sequence(const Segments& segments, int64_t index) : begin(segments.offsets[index]) {
    const uint64_t start = begin, end = segments.offsets[index + 1];
    valid = has_valid_ends(segments) & (start <= end) & (end <= static_cast<uint64_t>(segments.rows));
    length = valid ? end - start : 0;
  }
};

// Writes the sums of short sequences, and NaN for the others. Returns whether this thread has a medium one.
template <class T, class Summer>
__device__ bool sum_short_sequences(const SegmentSumPlan<T>& plan, Summer summer, int64_t first, int count) {
  int team = threadIdx.x;
  const int member = plan.small_teams.threads.split(team);
  bool is_medium = false;
  if (team < count) {
    const Sequence sequence(plan.segments, first + team);
    if (sequence.valid && sequence.length <= plan.longest_short) {
      summer.add_rows(plan.small_teams, member, sequence.begin, sequence.length);
    } else {
      summer.poison();
      is_medium = sequence.valid && sequence.length <= plan.chunk_rows.value();
    }
  }
  if (plan.store_packs) {
    summer.store_packs(plan.small_teams, member, team < count ? plan.out + summer.start_of_row(first + team) : nullptr);
  } else {
    summer.fold(plan.small_teams, count, member, Sums<T>{plan.out + summer.start_of_row(first), nullptr});
  }
  return is_medium;
}

// Rows that the whole block is to sum.
template <class T>
struct Job {
  int64_t begin;
  int length;  // 0 if there is nothing to do
  T* rounded;
  Wide<T>* wide;
};

// The part of a long sequence at the start or the end of a chunk. For a whole warp.
template <class T>
__device__ Job<T> find_long_part(const SegmentSumPlan<T>& plan, int chunk, int64_t column, bool is_head) {
  const int64_t chunk_begin = chunk * plan.chunk_rows.value();
  const int64_t chunk_end = lesser(chunk_begin + plan.chunk_rows.value(), plan.segments.rows);
  const int64_t row = is_head ? chunk_begin : chunk_end - 1, index = find_sequence_as_warp(plan.segments, row);
  const Sequence sequence(plan.segments, index);
  const int64_t begin = sequence.begin, end = begin + sequence.length;
  const bool found =
      sequence.length > plan.chunk_rows.value() && begin <= row && row < end && (begin < chunk_begin) == is_head;
  if (is_head && column == 0 && threadIdx.x == 0) {
    const int first = found ? plan.chunk_rows.quotient(begin) : 0;
    const int chunks = found ? plan.chunk_rows.quotient(end - 1) - first + 1 : 0;
    plan.head_of_chunk[chunk] = {index, first, chunks};
  }
  Wide<T>* partial = (is_head ? plan.heads : plan.tails) + (chunk - is_head) * plan.segments.width + column;
  const int64_t first_row = greater(begin, chunk_begin);
  return {first_row, found ? static_cast<int>(lesser(end, chunk_end) - first_row) : 0, nullptr, partial};
}

template <class T, bool kAligned>
__global__ void __launch_bounds__(kSegmentThreads, 8) sum_segments_kernel(SegmentSumPlan<T> plan) {
  alignas(16) __shared__ Wide<T> shared[padded(kSegmentThreads * kPackSize<T>)];
  __shared__ Job<T> long_parts[2];
  // The two kinds of block alternate, so that memory stays busy while the blocks for chunks search.
  const bool paired = blockIdx.x < 2 * plan.paired_blocks;
  const bool for_chunk = paired ? blockIdx.x % 2 == 0 : plan.more_chunk_blocks;
  int number = paired ? blockIdx.x / 2 : blockIdx.x - plan.paired_blocks;
  const int64_t column = int64_t{plan.tiles.split(number)} * plan.tile_width.value();
  const SegmentSummer<T, kAligned> summer(plan.segments, plan.rows, plan.tile_width, column, shared);

  const int64_t first = int64_t{number} * plan.small_teams.count;
  const int jobs = for_chunk ? 2 : lesser(plan.small_teams.count, plan.segments.count - first);
  bool has_work = false;
  if (!for_chunk) {
    has_work = sum_short_sequences(plan, summer, first, jobs);
  } else if (threadIdx.x < 2 * kWarpSize) {
    const Job<T> job = find_long_part(plan, number, column, threadIdx.x < kWarpSize);
    if (threadIdx.x % kWarpSize == 0) long_parts[threadIdx.x / kWarpSize] = job;
    has_work = job.length > 0;
  }
  if (!__syncthreads_or(has_work)) return;

  const auto medium_job = [&](int64_t index) {
    const Sequence sequence(plan.segments, index);
    const bool is_medium = sequence.length > plan.longest_short && sequence.length <= plan.chunk_rows.value();
    return Job<T>{sequence.begin, is_medium ? static_cast<int>(sequence.length) : 0,
                  plan.out + summer.start_of_row(index), nullptr};
  };
#pragma unroll 1
  for (int i = 0; i < jobs; ++i) {
    const Job<T> job = for_chunk ? long_parts[i] : medium_job(first + i);
    if (job.length == 0) continue;
    SegmentSummer<T, kAligned> block = summer;
    if (threadIdx.x < plan.whole_block.threads.value())
      block.add_rows(plan.whole_block, threadIdx.x, job.begin, job.length);
    __syncthreads();
    block.fold(plan.whole_block, 1, threadIdx.x, Sums<T>{job.rounded, job.wide});
  }
}

// Every chunk with a head of a sequence takes a share of its columns, so a longer sequence gets more blocks.
template <class T>
__global__ void __launch_bounds__(kFinishThreads) finish_long_sequences(SegmentSumPlan<T> plan, Divisor<int> tiles) {
  int chunk = blockIdx.x;
  const int64_t width = plan.segments.width, first_column = int64_t{tiles.split(chunk)} * kFinishWidth;
  const Head head = plan.head_of_chunk[chunk];
  if (head.chunks == 0) return;
  const int columns = lesser(kFinishWidth, width - first_column), helpers = head.chunks - 1;
  const int share = lesser(ceil_div(columns, helpers), kFinishThreads), lanes_log2 = 32 - __clz(share - 1);
  const int lane = threadIdx.x & ((1 << lanes_log2) - 1), row = threadIdx.x >> lanes_log2;
  const int64_t first_partial = head.first_chunk * width + first_column;

#pragma unroll 1
  for (int first = (chunk - head.first_chunk - 1) << lanes_log2; first < columns; first += helpers << lanes_log2) {
    const int column = first + lane;
    Wide<T> total = 0;
    if (column < columns) {
      const Wide<T> tail = row == 0 ? plan.tails[first_partial + column] : 0;
      total =
          strided_sum(plan.heads + first_partial + column, width, row, kFinishThreads >> lanes_log2, helpers) + tail;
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
  if (width > UINT32_MAX) fail("On CUDA a row can have at most %u elements.", UINT32_MAX);
  if (!is_aligned(rows) && segments.rows > 0) {
    T* copy = call.scratch<T>(segments.rows * width);
    call.copy(rows, segments.rows * width, copy);
    rows = copy;
  }

  const int tile_width = tiles == 1 ? width : ceil_div(width, tiles * kSize) * kSize;  // then over half the capacity
  // Stepping by a multiple of `period` rows moves by whole packs.
  const int period = kSize / std::gcd(width, kSize);
  const bool aligned = period == 1 || (tiles == 1 && period * tile_width <= kCapacity);
  const int row_multiple = aligned ? period : 1, most_rows = kCapacity / tile_width / row_multiple * row_multiple;
  const int64_t mean_rows = segments.rows / segments.count, rows_per_multiple = kMeanSteps * row_multiple;
  // A lone thread's loads use half of each memory sector, so it gets a partner if there is work for two.
  const bool needs_partner = row_multiple * width == kSize && mean_rows >= 6 * row_multiple;
  const int64_t multiples = greater((mean_rows + rows_per_multiple / 2) / rows_per_multiple, needs_partner ? 2 : 1);
  const int team_rows = lesser(multiples * row_multiple, most_rows);
  const Teams small_teams(team_rows, width, tile_width, kSize, kSegmentThreads);

  const bool store_packs =
      period == 1 ? team_rows <= kWarpSize && is_aligned(out) : kSize % width == 0 && team_rows <= kWarpSize * period;

  const int chunk_rows = greater(most_rows * kChunkSteps, kFewestChunkRows);
  const int64_t chunks = segments.rows > chunk_rows ? ceil_div(segments.rows, chunk_rows) : 0;
  const int64_t chunk_blocks = chunks * tiles, team_blocks = ceil_div(segments.count, small_teams.count) * tiles;
  const int64_t partial_size = greater(chunks - 1, 0) * width;
  const SegmentSumPlan<T> plan{segments,
                               rows,
                               out,
                               tiles,
                               tile_width,
                               small_teams,
                               Teams(most_rows, width, tile_width, kSize, 1),
                               chunk_rows,
                               lesser(team_rows * kMostTeamSteps, chunk_rows),
                               static_cast<int>(lesser(chunk_blocks, team_blocks)),
                               chunk_blocks > team_blocks,
                               store_packs,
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
