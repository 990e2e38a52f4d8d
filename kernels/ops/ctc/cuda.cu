// Both directions of each row run at once, a block for each. No sum uses atomics.
#include "ops/ctc/operator.h"
#include "plugin/registry.h"
#include "primitives/cuda/rows.cuh"

namespace ort_ops {
namespace ctc {
namespace {

using cuda::Team;
constexpr int kMostWalkers = 1024, kLinkThreads = 128;

template <class T>
__global__ void __launch_bounds__(cuda::kMostRowThreads)
    find_emissions(Team team, Forward<T> pass, Wide<T>* emissions) {
  const Batch& batch = pass.batch;
  const int64_t line = team.index(), start = line * batch.classes;
  const bool is_live = line < batch.rows * batch.frames;
  cuda::RunningExpSum<Wide<T>> running;
  cuda::sweep<T>(team, start, is_live ? batch.classes : 0, {pass.x}, nullptr,
                 [&](int64_t, auto& values) { running.add(values[0]); });
  const LogSumExp<Wide<T>> total = running.over(team);
  if (!is_live) return;
  if (team.lane() == 0) pass.log_sums[line] = total;
  for (int64_t slot = team.lane(); slot < batch.slots(); slot += team.lanes()) {
    emissions[line * batch.slots() + slot] = batch.emission(pass.x + start, line / batch.frames, slot, total);
  }
}

// `histories` is [directions, rows, turns, states]. Where each state has a thread, turns meet in shared memory.
template <class A>
__global__ void __launch_bounds__(kMostWalkers)
    follow(Batch batch, const A* __restrict__ emissions, A* histories, A* losses, int* state_counts) {
  __shared__ A recent[2][kMostWalkers];
  const int64_t row = blockIdx.x % batch.rows, slots = batch.slots();
  const Walk walk(batch, row, blockIdx.x >= batch.rows);
  const A* before = nullptr;
  A* now = histories + blockIdx.x * batch.frames * batch.states();
  emissions += row * batch.frames * slots;
  if (const int place = threadIdx.x; walk.states <= blockDim.x) {
    const bool is_live = place < walk.states, skips = is_live && walk.may_skip(place);
    emissions += is_live ? walk.slot(place) : 0;
    const auto emission = [&](int64_t turn) { return turn < walk.frames ? emissions[walk.frame(turn) * slots] : 0; };
    A own = emission(0), next = emission(1);
    for (int64_t turn = 0; turn < walk.frames; ++turn, now += batch.states()) {
      const A after_next = emission(turn + 2);
      if (is_live) now[place] = recent[turn % 2][place] = Walk::arrival(before, place, skips) + own;
      before = recent[turn % 2], own = next, next = after_next;
      __syncthreads();
    }
  } else {
    for (int64_t turn = 0; turn < walk.frames; ++turn, before = now, now += batch.states()) {
      for (int each = place; each < walk.states; each += blockDim.x) {
        now[each] =
            Walk::arrival(before, each, walk.may_skip(each)) + emissions[walk.frame(turn) * slots + walk.slot(each)];
      }
      __syncthreads();
    }
  }
  if (threadIdx.x == 0 && !walk.is_backwards) losses[row] = walk.loss(before), state_counts[row] = walk.states;
}

template <class A>
__global__ void __launch_bounds__(cuda::kMostRowThreads)
    share_out(Team team, Batch batch, const A* emissions, const A* histories, const A* losses, const int* state_counts,
              A* shares) {
  const int64_t line = lesser(team.index(), batch.rows * batch.frames - 1), row = line / batch.frames;
  const int64_t frame = line % batch.frames, frames = batch.frames_of(row);
  const int states = frame < frames ? state_counts[row] : 0;
  const A* ahead = histories + line * batch.states();
  const A* behind = histories + ((batch.rows + row) * batch.frames + frames - 1 - frame) * batch.states() + states - 1;
  const auto of_state = [&](int state, int slot) {
    return state < states ? occupancy(ahead[state], behind[-state], emissions[line * batch.slots() + slot], losses[row])
                          : 0;
  };
  A blanks[] = {0};
  for (int slot = team.lane(); slot < batch.slots(); slot += team.lanes()) {
    blanks[0] += of_state(2 * slot, 0);
    if (slot > 0 && team.index() == line) shares[line * batch.slots() + slot] = of_state(2 * slot - 1, slot);
  }
  team.add_up(blanks);
  if (team.lane() == 0 && team.index() == line) shares[line * batch.slots()] = blanks[0];
}

// The slots of one class form a list.
struct Link {
  int next;  // 0 at the end
  bool is_first;
};

__global__ void link_slots(Batch batch, Link* links) {
  const int64_t place = int64_t{blockIdx.x} * kLinkThreads + threadIdx.x;
  const int64_t row = place / batch.slots(), slot = place % batch.slots();
  if (row >= batch.rows) return;
  const int64_t own = batch.class_of(row, slot);
  Link link{0, own >= 0 && own < batch.classes};
  for (int other = batch.longest; other > 0 && own >= 0; --other) {
    if (other != slot && batch.class_of(row, other) == own) other > slot ? link.next = other : link.is_first = false;
  }
  links[place] = link;
}

template <class T>
__global__ void __launch_bounds__(cuda::kMostRowThreads)
    write_gradient(Team team, Backward<T> pass, const Link* links) {
  using A = Wide<T>;
  const Batch& batch = pass.batch;
  const int64_t line = lesser(team.index(), batch.rows * batch.frames - 1), row = line / batch.frames;
  const int64_t start = line * batch.classes, slots = team.index() == line ? batch.slots() : 0;
  const A *shares = pass.occupancy + line * batch.slots(), factor = pass.d_losses[row];
  const LogSumExp<A> log_sum = pass.log_sums[line];
  A total[] = {0};
  for (int64_t slot = team.lane(); slot < slots; slot += team.lanes()) total[0] += shares[slot];
  team.add_up(total);
  const auto slope = [&](A x, A taken) {
    return ((total[0] == 0 ? 0 : total[0] * log_sum.probability(x)) - taken) * factor;
  };
  cuda::sweep<T>(team, start, slots ? batch.classes : 0, {pass.x}, pass.d_x, [&](int64_t, auto& values) {
    for (A& value : values[0]) value = slope(value, 0);
  });
  __syncthreads();
  links += row * batch.slots();
  for (int slot = team.lane(); slot < slots; slot += team.lanes()) {
    if (!links[slot].is_first) continue;
    A taken = shares[slot];
    for (int other = links[slot].next; other; other = links[other].next) taken += shares[other];
    const int64_t place = start + batch.class_of(row, slot);
    pass.d_x[place] = narrow<T>(slope(widen(pass.x[place]), taken));
  }
}

template <class T>
cuda::RowLaunch launch_over(const Batch& batch, int64_t width) {
  return {{batch.rows * batch.frames, width}, cuda::kPackSize<T>, /*packs_each=*/4, /*most_lanes_log2=*/8};
}

}  // namespace
}  // namespace ctc

template <class T>
void evaluate(Cuda& call, const ctc::Forward<T>& pass) {
  using namespace ctc;
  using A = Wide<T>;
  const Batch& batch = pass.batch;
  const int64_t directions = pass.occupancy ? 2 : 1;
  A* emissions = call.scratch<A>(element_count({batch.rows, batch.frames, batch.slots()}));
  A* histories = call.scratch<A>(element_count({directions, batch.rows, batch.frames, batch.states()}));
  int* state_counts = call.scratch<int>(batch.rows);
  const auto wide = launch_over<T>(batch, batch.classes), slotted = launch_over<A>(batch, batch.slots());
  if (batch.frames > 0) call.launch(find_emissions<T>, wide.blocks, wide.threads, wide.team, pass, emissions);
  const int walkers = lesser(ceil_div(batch.states(), cuda::kWarpSize) * cuda::kWarpSize, kMostWalkers);
  call.launch(follow<A>, directions * batch.rows, walkers, batch, emissions, histories, pass.losses, state_counts);
  if (!pass.occupancy || batch.frames == 0) return;
  call.launch(share_out<A>, slotted.blocks, slotted.threads, slotted.team, batch, emissions, histories, pass.losses,
              state_counts, pass.occupancy);
}

template <class T>
void evaluate(Cuda& call, const ctc::Backward<T>& pass) {
  using namespace ctc;
  const int64_t slots = pass.batch.rows * pass.batch.slots();
  Link* links = call.scratch<Link>(slots);
  call.launch(link_slots, ceil_div(slots, kLinkThreads), kLinkThreads, pass.batch, links);
  const auto launch = launch_over<T>(pass.batch, pass.batch.classes);
  call.launch(write_gradient<T>, launch.blocks, launch.threads, launch.team, pass, links);
}

static const Registration<Cuda, Ctc, CtcGrad> registration;

}  // namespace ort_ops
