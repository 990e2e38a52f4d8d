#include "ops/region/definition.h"

#include <cinttypes>
#include <map>
#include <mutex>

namespace ort_ops::region {
namespace {

struct Definitions {
  std::mutex mutex;
  std::map<int64_t, std::shared_ptr<const Definition>> by_key;
};

Definitions& definitions() {
  static auto& all = *new Definitions;
  return all;
}

// Reads what ort_ops/runtime/generated/definitions.py has written. A list starts with its length.
class Reader {
 public:
  explicit Reader(const int64_t* words) : next_(words) {}

  Definition definition() {
    Definition read{list(&Reader::operand), list(&Reader::operand), list(&Reader::launch), {}};
    if (!read.launches.empty()) return read;
    Program& program = read.program;
    program.registers = word();
    program.column_loops = word();
    program.loops = records<Loop>();
    program.derived = records<Derived>();
    program.indices = records<int64_t>(1 + program.variables());
    program.instructions = records<Instruction>();
    return read;
  }

 private:
  int64_t word() { return *next_++; }
  Operand operand() { return {ElementType(word()), records<int64_t>()}; }
  Launch launch() { return {reinterpret_cast<void*>(word()), word(), word(), records<int64_t>()}; }

  template <class Item>
  std::vector<Item> list(Item (Reader::*read)()) {
    std::vector<Item> items(word());
    for (Item& item : items) item = (this->*read)();
    return items;
  }

  template <class Record>
  std::vector<Record> records(size_t in_a_row = 1) {
    std::vector<Record> items(word() * in_a_row);
    for (Record& item : items) memcpy(&item, next_, sizeof(item)), next_ += sizeof(item) / sizeof(*next_);
    return items;
  }

  const int64_t* next_;
};

}  // namespace

std::shared_ptr<const Definition> find_definition(int64_t key) {
  const std::lock_guard lock(definitions().mutex);
  const auto found = definitions().by_key.find(key);
  if (found == definitions().by_key.end()) fail("Only a Trainer makes this operator, and no file may hold it.");
  return found->second;
}

Bound::Bound(Call& call, const Definition& definition) : sizes(call.input(0).data<int64_t>()) {
  // On the CPU, ONNX Runtime turns a float16 node into a float32 one if it does that to the node's neighbours.
  const auto may_be_widened = [&](const Operand& operand) {
    return operand.type == ElementType::kFloat16 && definition.launches.empty();
  };
  buffers.reserve(definition.inputs.size() + definition.outputs.size());
  for (const Operand& expected : definition.inputs) {
    const Tensor input = call.input(1 + buffers.size());
    const int64_t count = sizes[expected.sizes[0]];
    const bool is_widened = may_be_widened(expected) && input.type == ElementType::kFloat32;
    if ((input.type != expected.type && !is_widened) || input.size() != count) {
      fail("An input is %s%s, where %" PRId64 " elements of %s were foreseen. Report this.",
           describe(input.type).c_str(), describe(input.shape).c_str(), count, describe(expected.type).c_str());
    }
    buffers.push_back({const_cast<void*>(input.address), input.type, count});
  }
  for (const Operand& output : definition.outputs) {
    Shape shape = output.sizes;
    for (int64_t& size : shape) size = sizes[size];
    const size_t index = buffers.size() - definition.inputs.size();
    const ElementType type = may_be_widened(output) ? call.output_type(index, shape) : output.type;
    buffers.push_back({call.output<void>(index, shape), type, element_count(shape)});
  }
}

// With null for the words, the key is forgotten. A node that has found its definition keeps it.
extern "C" __attribute__((visibility("default"))) void OrtOpsDefineRegion(int64_t key, const int64_t* words) {
  const std::lock_guard lock(definitions().mutex);
  if (!words) return void(definitions().by_key.erase(key));
  definitions().by_key[key] = std::make_shared<Definition>(Reader(words).definition());
}

}  // namespace ort_ops::region
