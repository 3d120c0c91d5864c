#include "launcher/recovery/discovery.hpp"

#include <fmt/format.h>

#include <utility>

#include "common/text.hpp"
#include "launcher/errors.hpp"

namespace roundel::launcher {
namespace {

constexpr std::chrono::seconds kDiscoveryPeriod{1};

}  // namespace

Discovery::Discovery(std::string script, Environment environment)
    : command_{"/bin/sh", "-c", std::move(script)}, environment_(std::move(environment)) {
  read(capture(command_, environment_));
  next_run_ = now() + kDiscoveryPeriod;
}

Time Discovery::watch(Poll& poll) { return running_ ? running_->watch(poll) : next_run_; }

std::string Discovery::advance() {
  std::string problem;
  try {
    if (!running_ && now() >= next_run_) running_.emplace(command_, environment_);
    const std::optional<Captured> answer = running_ ? running_->result() : std::nullopt;
    if (!answer) return {};
    read(*answer);
  } catch (const std::runtime_error& error) {
    problem = fmt::format("{}. The last list of hosts stands", error.what());
  }
  running_.reset();
  next_run_ = now() + kDiscoveryPeriod;
  return std::exchange(last_problem_, problem) == problem ? "" : problem;
}

void Discovery::read(const Captured& answer) {
  if (answer.status != 0) {
    throw LaunchError(fmt::format("the host discovery script ended with status {}: {}",
                                  answer.status, trimmed(answer.errors)));
  }
  hosts_ = trimmed(answer.output).empty()
               ? Hosts()
               : parse_host_file(answer.output, "the host discovery script's output",
                                 Repeats::kAreIgnored);
}

}  // namespace roundel::launcher
