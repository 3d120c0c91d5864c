#include "launcher/recovery/elastic_hosts.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <csignal>
#include <utility>

#include "common/text.hpp"
#include "launcher/errors.hpp"
#include "launcher/job/console.hpp"
#include "launcher/plan/job_environment.hpp"
#include "launcher/runner.hpp"

namespace roundel::launcher {
namespace {

constexpr std::chrono::seconds kDiscoveryPeriod{1};
constexpr int kUsualElasticTimeout = 600;
constexpr std::chrono::milliseconds kUpdatePeriod{250};

/// Lays the job out as if it were not elastic, but with --min-np ranks if the hardware suggests
/// fewer.
HostShares counted_layout(Options options) {
  HostShares shares = Runner(options).layout().shares;
  if (count_ranks(shares) >= options.recovery.min_ranks.value_or(0)) return shares;
  options.ranks = options.recovery.min_ranks;
  return Runner(options).layout().shares;
}

int seconds_to_wait(const Options& options) {
  if (options.recovery.timeout_seconds) return *options.recovery.timeout_seconds;
  const Environment environment = current_environment();
  const std::string_view text = trimmed(value_of(environment, "HOROVOD_ELASTIC_TIMEOUT"));
  if (text.empty()) return kUsualElasticTimeout;
  if (const std::optional<int> seconds = whole_number(text)) return *seconds;
  throw BadInput(
      fmt::format("HOROVOD_ELASTIC_TIMEOUT is '{}', but must be a whole number of seconds", text));
}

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
    problem = fmt::format("{}. The job keeps using the last list of hosts", error.what());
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

ElasticHosts::ElasticHosts(Options options)
    : options_(std::move(options)), this_host_(current_environment()), pool_(options_.recovery) {
  if (!options_.discovery_script.empty()) {
    discovery_.emplace(options_.discovery_script, job_environment(current_environment(), options_));
  } else if (options_.hosts.empty()) {
    options_.hosts = with_hosts(options_, counted_layout(options_)).hosts;
  }
}

int ElasticHosts::wait_for_hosts() {
  const int timeout = seconds_to_wait(options_);
  const Time deadline = now() + std::chrono::seconds(options_.dry_run ? 0 : timeout);
  const bool is_first = min_ranks_ == 0;
  const int needed =
      is_first ? options_.ranks.value_or(options_.recovery.min_ranks.value_or(1)) : min_ranks_;
  std::vector<int> numbers = signals_to_end();
  numbers.insert(numbers.end(), {SIGUSR1, SIGUSR2});
  Signals signals(numbers);
  for (bool has_said_so = false;; has_said_so = true) {
    if (const std::optional<int> signal = signals.take()) return *signal;
    if (usual_slots_ == 0) count_slots();
    refresh_pool();
    in_use_ = pool_.plan(now());
    const int ranks = count_ranks(in_use_);
    if (ranks >= needed) break;
    const std::string shortage =
        fmt::format("the job needs {}, and its hosts have {}", counted(needed, "slot"), ranks);
    if (!discovery_ && pool_.next_return(now()) == kNever) {
      if (is_first) throw BadInput(shortage);
      throw LaunchError(shortage);
    }
    if (now() >= deadline)
      throw LaunchError(shortage +
                        " at the end of --elastic-timeout. Add hosts, or raise that limit");
    if (!has_said_so) say(fmt::format("{}; waiting up to {} s for more", shortage, timeout));
    Poll poll;
    poll.on(signals.descriptor(), [] {});
    poll.wait_until(std::min(deadline, watch(poll)));
    for (const std::string& line : update()) say(line);
  }
  if (is_first) {
    min_ranks_ =
        options_.recovery.min_ranks.value_or(options_.ranks.value_or(count_ranks(in_use_)));
  }
  have_hosts_changed_ = false;
  return 0;
}

bool ElasticHosts::drop_unreachable_hosts(const Options& job) {
  bool has_dropped = false;
  for (const HostShare& share : in_use_) {
    const Outcome trial = Runner(with_hosts(job, {{share.host, 1}})).try_hosts();
    if (trial.is_cancelled) return false;
    if (trial.status == 0) continue;
    say(pool_.ban(share.host, now()));
    has_dropped = true;
  }
  return has_dropped;
}

Time ElasticHosts::watch(Poll& poll) {
  return std::min(next_update_, discovery_ ? discovery_->watch(poll) : kNever);
}

Words ElasticHosts::update() {
  const std::string problem = discovery_ ? discovery_->advance() : "";
  if (now() >= next_update_) {
    next_update_ = now() + kUpdatePeriod;
    refresh_pool();
    have_hosts_changed_ = pool_.plan(now()) != in_use_;
  }
  return problem.empty() ? Words() : Words{problem};
}

Hosts ElasticHosts::listed_hosts() const {
  return merge_aliases(discovery_ ? discovery_->hosts() : options_.hosts,
                       [this](std::string_view name) { return this_host_.is(name); });
}

void ElasticHosts::count_slots() {
  Options plain = options_;
  plain.hosts = listed_hosts();
  for (Host& host : plain.hosts) {
    if (!host.slots) host.slots = options_.slots_per_host;
    usual_slots_ = std::max(usual_slots_, host.slots.value_or(0));
  }
  if (std::ranges::all_of(plain.hosts, [](const Host& host) { return host.slots.has_value(); })) {
    return;
  }
  std::map<std::string, int> ranks_on;
  for (const HostShare& share : counted_layout(plain))
    ranks_on.emplace(this_host_.key_for(share.host), share.ranks);
  for (const Host& host : plain.hosts) {
    counted_slots_[host.name] = ranks_on[this_host_.key_for(host.name)];
    usual_slots_ = std::max(usual_slots_, counted_slots_[host.name]);
  }
}

void ElasticHosts::refresh_pool() {
  HostShares hosts;
  for (const Host& host : listed_hosts()) {
    const auto counted = counted_slots_.find(host.name);
    const int guess = counted == counted_slots_.end() ? usual_slots_ : counted->second;
    hosts.push_back({host.name, host.slots.value_or(options_.slots_per_host.value_or(guess))});
  }
  pool_.set_hosts(hosts);
}

}  // namespace roundel::launcher
