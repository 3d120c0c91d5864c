#include "ops/cpu/reduce.hpp"

#include "ops/cpu/reduce_simd.hpp"
#include "ops/cpu/reduce_wide.hpp"

namespace roundel::cpu {

void reduce(const Reduction& reduction, Sources sources, std::byte* output, Sharing sharing,
            std::size_t count) {
  const bool plain =
      reduction.input == reduction.output && reduction.prescale == 1.0 && !reduction.scales_total();
  if (plain && sources.size() == 1 && sources[0] == output && sharing.mirror == nullptr) return;
  if (is_integer(reduction.input) && (!plain || reduction.combine == Combine::kProduct)) {
    reduce_wide(reduction, sources, output, sharing.mirror, count);
  } else {
    reduce_simd(reduction, sources, output, sharing, count);
  }
}

void reduce_lists(const Reduction& reduction, std::span<const std::byte*> sources, std::size_t own,
                  ListPosition input, ListPosition output, Sharing sharing, std::size_t count) {
  const std::size_t input_size = size_of(reduction.input);
  const std::size_t output_size = size_of(reduction.output);
  for (std::size_t done = 0; done < count;) {
    const auto from = input.list->run_at((input.element + done) * input_size);
    const auto to = output.list->run_at((output.element + done) * output_size);
    const std::size_t run =
        std::min({from.size() / input_size, to.size() / output_size, count - done});
    sources[own] = from.data();
    reduce(reduction, sources, to.data(), sharing, run);
    for (const std::byte*& source : sources) source += run * input_size;
    if (sharing.mirror != nullptr) sharing.mirror += run * output_size;
    done += run;
  }
}

}  // namespace roundel::cpu
