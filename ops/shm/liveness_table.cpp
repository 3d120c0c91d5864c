#include "ops/shm/liveness_table.hpp"

#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <fstream>
#include <string>

namespace roundel::shm {
namespace {

bool has_ended(int process) {
  if (kill(process, 0) != 0 && errno == ESRCH) return true;
  // A process that nobody has reaped still answers kill(). The line is "pid (name) state ...".
  std::ifstream file("/proc/" + std::to_string(process) + "/stat");
  std::string line;
  std::getline(file, line);
  const std::size_t name_end = line.rfind(')');
  return name_end != std::string::npos && line.compare(name_end, 3, ") Z") == 0;
}

}  // namespace

LivenessTable::LivenessTable(std::shared_ptr<Segment> segment, std::size_t local_rank)
    : segment_(std::move(segment)),
      entries_(reinterpret_cast<Entry*>(segment_->data())),
      own_(entries_ + local_rank) {
  own_->process = getpid();
}

Liveness LivenessTable::liveness_of(std::size_t local_rank) const {
  const Entry& entry = entries_[local_rank];
  const int process = entry.process;
  // The process is checked first, because a rank calls mark_stopped() before it exits.
  const bool ended = process != 0 && has_ended(process);
  const Liveness declared = entry.liveness;
  return ended && declared == Liveness::kAlive ? Liveness::kFailed : declared;
}

}  // namespace roundel::shm
