#include "ops/shm/segment.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

#include <filesystem>
#include <random>
#include <system_error>
#include <utility>

namespace roundel::shm {
namespace {

[[noreturn]] void fail(int error, const std::string& action) {
  throw std::system_error(error, std::generic_category(), action);
}

std::string label_of(std::uint64_t token) { return fmt::format("roundel-{:016x}", token); }

}  // namespace

Segment::Segment(std::size_t size, std::size_t sparse) : size_(size + sparse) {
  std::random_device entropy;
  const std::uint64_t token = std::uniform_int_distribution<std::uint64_t>()(entropy);
  const int descriptor = memfd_create(label_of(token).c_str(), MFD_CLOEXEC);
  if (descriptor < 0) fail(errno, "memfd_create");
  // Reserving the pages now makes a shortage an error here, and not a SIGBUS during training.
  int error = ftruncate(descriptor, static_cast<off_t>(size_)) == 0 ? EINTR : errno;
  while (error == EINTR) error = posix_fallocate(descriptor, 0, static_cast<off_t>(size));
  if (error != 0) {
    close(descriptor);
    fail(error, fmt::format("reserving {} bytes of shared memory", size_));
  }
  address_ = {getpid(), descriptor, token};
  map_or_close(descriptor, sparse != 0);
}

Segment::Segment(const Address& address, std::size_t size, std::size_t sparse)
    : address_(address), size_(size + sparse) {
  const std::string path = fmt::format("/proc/{}/fd/{}", address.process, address.descriptor);
  std::error_code error;
  const std::string target = std::filesystem::read_symlink(path, error);
  if (error) fail(error.value(), "reading " + path);
  if (target.find(label_of(address.token)) == std::string::npos) {
    fail(ENOENT, path + " belongs to another process (are the ranks in separate containers?)");
  }
  const int descriptor = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (descriptor < 0) fail(errno, "opening " + path);
  map_or_close(descriptor, sparse != 0);
  stop_sharing();
}

void Segment::map_or_close(int descriptor, bool is_sparse) {
  const int flags = is_sparse ? MAP_SHARED : MAP_SHARED | MAP_POPULATE;
  void* data = mmap(nullptr, size_, PROT_READ | PROT_WRITE, flags, descriptor, 0);
  if (data == MAP_FAILED) {  // NOLINT(performance-no-int-to-ptr): the system's constant
    const int error = errno;
    close(descriptor);
    fail(error, fmt::format("mapping {} bytes of shared memory", size_));
  }
  descriptor_ = descriptor;
  data_ = static_cast<std::byte*>(data);
}

void Segment::stop_sharing() {
  if (descriptor_ >= 0) close(std::exchange(descriptor_, -1));
}

Segment::~Segment() {
  munmap(data_, size_);
  stop_sharing();
}

}  // namespace roundel::shm
