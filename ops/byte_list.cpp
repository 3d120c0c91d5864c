#include "ops/byte_list.hpp"

#include <cstring>

#include "ops/cpu/prefetch.hpp"

namespace roundel {

template <typename Visit>
void ByteList::for_each_run(std::size_t offset, std::size_t length, Visit visit) const {
  length = available(offset, length);
  for (std::size_t done = 0; done < length;) {
    const std::span<std::byte> run = run_at(offset + done);
    const std::size_t size = std::min(run.size(), length - done);
    visit(run.data(), size, done);
    done += size;
  }
}

void ByteList::append(const ByteList& other) {
  other.for_each_run(0, other.size(),
                     [&](std::byte* data, std::size_t size, std::size_t) { append(data, size); });
}

ByteList ByteList::slice(std::size_t offset, std::size_t length) const {
  ByteList result;
  for_each_run(offset, length,
               [&](std::byte* data, std::size_t size, std::size_t) { result.append(data, size); });
  return result;
}

void ByteList::read(std::size_t offset, std::size_t length, std::byte* destination) const {
  for_each_run(offset, length, [&](const std::byte* data, std::size_t size, std::size_t done) {
    if (data != destination + done) std::memcpy(destination + done, data, size);
  });
}

void ByteList::write(std::size_t offset, std::size_t length, const std::byte* source) const {
  for_each_run(offset, length, [&](std::byte* data, std::size_t size, std::size_t done) {
    if (data != source + done) std::memcpy(data, source + done, size);
  });
}

void ByteList::copy_to(const ByteList& other, std::size_t offset, std::size_t length) const {
  for_each_run(offset, length, [&](const std::byte* data, std::size_t size, std::size_t done) {
    other.write(offset + done, size, data);
  });
}

ByteList ByteList::share(std::size_t index, std::size_t parts, std::size_t unit) const {
  const std::size_t units = size() / unit;
  const std::size_t first = units / parts * index + std::min(index, units % parts);
  return slice(first * unit, share_of(units, parts, index) * unit);
}

std::vector<ByteList> ByteList::split(std::size_t parts, std::size_t unit) const {
  std::vector<ByteList> result;
  result.reserve(parts);
  for (std::size_t part = 0; part < parts; ++part) result.push_back(share(part, parts, unit));
  return result;
}

void exchange_bytes(std::byte* shared, ByteRange source, ByteRange destination) {
  const std::size_t end = std::max(source.size(), destination.size());
  for (std::size_t done = 0; done < end;) {
    std::size_t size = end - done;
    const auto run_of = [&](const ByteRange& range) -> std::byte* {
      if (done >= range.size()) return nullptr;
      const std::span<std::byte> run = range.list->run_at(range.offset + done);
      size = std::min({size, run.size(), range.size() - done});
      return run.data();
    };
    const std::byte* const from = run_of(source);
    std::byte* const to = run_of(destination);
    cpu::exchange_bytes(shared + done, from, to, size);
    done += size;
  }
}

std::size_t longest(std::span<const ByteList> lists) {
  std::size_t result = 0;
  for (const ByteList& list : lists) result = std::max(result, list.size());
  return result;
}

std::size_t total_size(std::span<const ByteList> lists) {
  std::size_t result = 0;
  for (const ByteList& list : lists) result += list.size();
  return result;
}

}  // namespace roundel
