#include "launcher/system/process_tree.hpp"

#include <fmt/format.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <chrono>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <map>
#include <thread>

#include "common/text.hpp"

namespace roundel::launcher {
namespace {

/// Reaps the children that have ended, and returns whether any is left.
bool reap_ended_children() {
  pid_t ended = 0;
  while ((ended = waitpid(-1, nullptr, WNOHANG)) > 0) {
  }
  return ended == 0;
}

}  // namespace

std::optional<ProcessInfo> ProcessInfo::read(pid_t id) {
  std::string line;
  std::getline(std::ifstream(fmt::format("/proc/{}/stat", id)), line, '\0');
  // The state and the parent follow the name, which may hold anything.
  const std::size_t open = line.find('(');
  const std::size_t close = line.rfind(')');
  if (close == std::string::npos) return {};
  const auto fields = words_of(std::string_view(line).substr(close + 1));
  if (fields.size() < 2) return {};
  return ProcessInfo{id, whole_number(fields[1]).value_or(0), fields[0][0],
                     line.substr(open + 1, close - open - 1)};
}

std::string ProcessInfo::describe() const { return fmt::format("{} (pid {})", name, id); }

std::vector<int> numbers_in(const std::string& folder) {
  std::vector<int> numbers;
  std::error_code gone;
  for (std::filesystem::directory_iterator entry(folder, gone); entry != end(entry);
       entry.increment(gone)) {
    if (const auto number = whole_number(entry->path().filename().native())) {
      numbers.push_back(*number);
    }
  }
  return numbers;
}

bool has_children() {
  siginfo_t unused{};
  return waitid(P_ALL, 0, &unused, WEXITED | WNOHANG | WNOWAIT) == 0;
}

std::vector<ProcessInfo> list_descendants() {
  if (!has_children()) return {};
  std::map<pid_t, std::vector<ProcessInfo>> children;
  for (const pid_t id : numbers_in("/proc")) {
    if (const auto process = ProcessInfo::read(id)) children[process->parent].push_back(*process);
  }
  std::vector<ProcessInfo> found = std::move(children[getpid()]);
  for (std::size_t at = 0; at < found.size(); ++at) {
    const std::vector<ProcessInfo> more = std::move(children[found[at].id]);
    found.insert(found.end(), more.begin(), more.end());
  }
  // A process whose first thread has exited shows as a zombie while its others run.
  std::erase_if(found, [](const ProcessInfo& process) {
    return process.state == 'Z' && numbers_in(fmt::format("/proc/{}/task", process.id)).size() < 2;
  });
  return found;
}

void become_subreaper() { prctl(PR_SET_CHILD_SUBREAPER, 1); }

std::vector<ProcessInfo> kill_descendants() {
  using namespace std::chrono_literals;
  const std::vector<ProcessInfo> alive = list_descendants();
  // Each generation becomes our children as the one before it dies. Only children are signalled,
  // since their ids cannot pass to another process until we reap them.
  const auto deadline = std::chrono::steady_clock::now() + 2s;
  while (reap_ended_children() && std::chrono::steady_clock::now() < deadline) {
    for (const ProcessInfo& process : list_descendants()) {
      if (process.parent == getpid()) kill(process.id, SIGKILL);
    }
    std::this_thread::sleep_for(2ms);
  }
  return alive;
}

}  // namespace roundel::launcher
