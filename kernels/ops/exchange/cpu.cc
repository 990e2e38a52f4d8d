#include <atomic>
#include <cstring>

#include "ops/exchange/operator.h"
#include "plugin/registry.h"
#include "primitives/cpu/pieces.h"

namespace ort_ops {
namespace exchange {

using Keeper = char* (*)(int64_t key, int64_t request, int64_t bytes, int64_t is_on_gpu);
static std::atomic<Keeper> keeper;

extern "C" __attribute__((visibility("default"))) void OrtOpsSetBucketKeeper(Keeper given) { keeper = given; }

char* ask(int64_t key, Request request, int64_t bytes, bool is_on_gpu) {
  const Keeper known = keeper;
  char* address = known ? known(key, request, bytes, is_on_gpu) : nullptr;
  if (!address) fail("The processes could not exchange this bucket.");
  return address;
}

}  // namespace exchange

void copy_all(Cpu& call, const std::vector<exchange::Copy>& copies) {
  const std::vector<cpu::Piece> pieces = cpu::cut_into_pieces(copies);
  cpu::for_each_piece(call, pieces, [&](int64_t index) {
    const cpu::Piece piece = pieces[index];
    const exchange::Copy& copy = copies[piece.tensor];
    std::memcpy(copy.target + piece.begin, copy.source + piece.begin, piece.end - piece.begin);
  });
}

static const UntypedRegistration<Cpu, exchange::Send> send;
static const UntypedRegistration<Cpu, exchange::Receive> receive;

}  // namespace ort_ops
