#include "primitives/layout.h"

namespace ort_ops {

std::vector<Layout> layouts_between(const Shape& large, const Shape& small) {
  size_t axis = large.size();
  // Consumes the innermost run of axes that are all kept, or all broadcast.
  const auto take = [&](bool kept) {
    int64_t size = 1;
    while (axis > 0 && small[axis - 1] == (kept ? large[axis - 1] : 1)) size *= large[--axis];
    return size;
  };

  std::vector<Layout> layouts;
  int64_t remaining = element_count(large), post = take(false), n = take(true);
  do {
    const int64_t pre = take(false);
    layouts.push_back({remaining / (pre * n * post), pre, n, post});
    remaining /= pre * post;
    post = 1;
    n *= take(true);
  } while (axis > 0);
  return layouts;
}

}  // namespace ort_ops
