"""The cache that bounds the plans of cuDNN and cuBLASLt. It is plain C++, so it needs no GPU."""

import subprocess

from tests.kernels.test_abi import compiler_errors

# For each key, prints whether its value was made, and how many values are then alive.
PROGRAM = """
#include <iostream>
#include <memory>
#include "primitives/lru_cache.h"
int main(int, char** arguments) {
  const auto alive = std::make_shared<int>();
  ort_ops::LruCache<char, std::pair<char, std::shared_ptr<int>>> cache(2);
  for (const char key : std::string(arguments[1])) {
    try {
      std::cout << cache.get(key, [&] {
        if (key == '!') throw key;
        std::cout << '+';
        return std::pair(key, alive);
      }).first;
    } catch (char) {}
    std::cout << alive.use_count() - 1 << ' ';
  }
}
"""


def test_the_least_recently_used_value_is_freed_and_a_failure_leaves_no_trace(tmp_path):
    assert compiler_errors(PROGRAM, "-o", tmp_path / "cache") == ""
    printed = subprocess.check_output([tmp_path / "cache", "abac!acb"], text=True)
    assert printed.split() == ["+a1", "+b2", "a2", "+c2", "2", "a2", "c2", "+b2"]
