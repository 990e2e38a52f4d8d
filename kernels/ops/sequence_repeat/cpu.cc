// Tasks share out the elements that are written, so neither lengths nor repeats matter.
#include <algorithm>

#include "ops/sequence_repeat/operator.h"
#include "plugin/registry.h"
#include "primitives/cpu/add.h"
#include "primitives/cpu/loops.h"

namespace ort_ops {
namespace {

// Calls `visit(sequence, from, to)` for the parts of [begin, end), where sequence i starts at `start_of(i)`.
template <class Start, class Visit>
void for_parts(int64_t count, int64_t begin, int64_t end, Start start_of, Visit visit) {
  int64_t sequence = 0;
  for (int64_t step = int64_t{1} << floor_log2(count); step > 0; step /= 2) {
    if (sequence + step < count && start_of(sequence + step) <= begin) sequence += step;
  }
  for (; begin < end; ++sequence) {
    const int64_t stop = lesser(start_of(sequence + 1), end);
    if (stop > begin) visit(sequence, begin, stop);
    begin = stop;
  }
}

}  // namespace

Copies plan_copies(Cpu& call, Copies copies) {
  const int64_t count = copies.segments.count;
  double size = 0;
  int64_t first_too_many = count;
  for (int64_t i = 0; i < count; ++i) {
    const double repeats = copies.count_of(i);
    if (repeats < 0) fail("Repeats[%" PRId64 "] is %.0f, but must be 0 or more.", i, repeats);
    size += repeats * (copies.length_of(i) + 1.0);
    if (size >= kTooManyCopies) first_too_many = lesser(first_too_many, i);
  }
  if (first_too_many < count) {
    fail("Repeats[%" PRId64 "] is %.0f, which makes the output too large to count.", first_too_many,
         static_cast<double>(copies.count_of(first_too_many)));
  }
  if (!copies.is_uniform) {
    int64_t *rows = call.scratch<int64_t>(count + 1), *sequences = call.scratch<int64_t>(count + 1);
    rows[0] = sequences[0] = 0;
    for (int64_t i = 0; i < count; ++i) {
      rows[i + 1] = rows[i] + copies.repeats[i] * copies.length_of(i);
      sequences[i + 1] = sequences[i] + copies.repeats[i];
    }
    copies.first_rows = rows, copies.first_sequences = sequences;
  }
  int64_t* totals = call.scratch<int64_t>(2);
  totals[0] = copies.first_row(count), totals[1] = copies.first_sequence(count);
  copies.totals = totals;
  return copies;
}

void write_repeated_offsets(Cpu& call, const Copies& copies, int64_t count, int64_t* offsets) {
  const auto start_of = [&](int64_t sequence) { return copies.first_sequence(sequence); };
  call.parallel_for(count, 1, [&](int64_t begin, int64_t end) {
    for_parts(copies.segments.count, begin, end, start_of, [&](int64_t sequence, int64_t from, int64_t to) {
      const int64_t first_row = copies.first_row(sequence), length = copies.length_of(sequence),
                    first = start_of(sequence);
      for (int64_t i = from; i < to; ++i) offsets[i] = first_row + (i - first) * length;
    });
  });
  offsets[count] = copies.totals[0];
}

template <class T>
void repeat_sequences(Cpu& call, const Copies& copies, int64_t rows, const T* x, T* out) {
  constexpr int64_t kShortPeriod = 8;
  const int64_t width = copies.segments.width;
  const auto start_of = [&](int64_t sequence) { return copies.first_row(sequence) * width; };
  call.parallel_for(rows * width, 1, [&](int64_t begin, int64_t end) {
    for_parts(copies.segments.count, begin, end, start_of, [&](int64_t sequence, int64_t from, int64_t to) {
      const T* source = x + copies.segments.offsets[sequence] * width;
      const int64_t period = copies.length_of(sequence) * width;
      int64_t phase = from == begin ? (from - start_of(sequence)) % period : 0;
      if (period <= kShortPeriod) {
        for (; from < to; phase = phase + 1 == period ? 0 : phase + 1) out[from++] = source[phase];
      }
      for (; from < to; from += period - phase, phase = 0) {
        std::copy_n(source + phase, lesser(period - phase, to - from), out + from);
      }
    });
  });
}

template <class T>
void add_copies(Cpu& call, const Copies& copies, int64_t rows, const T* d_out, T* dx) {
  using namespace cpu;
  using A = Wide<T>;
  constexpr int64_t kBlockCopies = 64;  // summed in A before they go into a double
  const Segments& segments = copies.segments;
  const auto start_of = [&](int64_t sequence) { return segments.offsets[sequence] * segments.width; };
  const auto add_part = [&](int64_t sequence, int64_t from, int count, A* sums) {
    const int64_t period = copies.length_of(sequence) * segments.width, repeats = copies.count_of(sequence);
    const int64_t first = copies.first_row(sequence) * segments.width + (from - start_of(sequence));
    Chunk<A> chunk;
    double exact[kChunkSize];
    for (int64_t block = 0; block < repeats; block += kBlockCopies) {
      for (int64_t copy = block; copy < lesser(block + kBlockCopies, repeats); ++copy) {
        add_into(sums, read(Dense<T>{d_out}, first + copy * period, count, chunk), count);
      }
      if (repeats <= kBlockCopies) return;
      for (int i = 0; i < count; ++i) exact[i] = (block > 0 ? exact[i] : 0) + sums[i], sums[i] = 0;
    }
    if (repeats > 0) std::copy_n(exact, count, sums);
  };
  call.parallel_for(segments.rows * segments.width, 1 + rows / segments.rows, [&](int64_t begin, int64_t end) {
    for (; begin < end; begin += kChunkSize) {
      const int size = lesser(kChunkSize, end - begin);
      alignas(64) A sums[kChunkSize] = {};
      for_parts(segments.count, begin, begin + size, start_of, [&](int64_t sequence, int64_t from, int64_t to) {
        add_part(sequence, from, to - from, sums + (from - begin));
      });
      write(sums, size, dx + begin, false);
    }
  });
}

static const Registration<Cpu, SequenceRepeat, SequenceRepeatGrad> registration;

}  // namespace ort_ops
