#include "launcher/system/process.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>

#include "common/text.hpp"
#include "launcher/errors.hpp"

namespace roundel::launcher {
namespace {

using namespace std::chrono_literals;

std::vector<char*> pointers_to(Words& words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  return pointers;
}

}  // namespace

std::filesystem::path own_path() { return std::filesystem::read_symlink("/proc/self/exe"); }

std::string find_program(std::string_view name, std::string_view folders) {
  for (const std::string_view folder : split(folders, ':')) {
    const std::filesystem::path path = std::filesystem::path(folder) / name;
    std::error_code absent;
    if (!folder.empty() && is_regular_file(path, absent) && access(path.c_str(), X_OK) == 0) {
      return path;
    }
  }
  return {};
}

void exec_program(const Words& arguments, const Environment& environment) {
  Words words = arguments;
  Words entries;
  for (const auto& [name, value] : environment)
    entries.push_back(fmt::format("{}={}", name, value));
  std::vector<char*> variables = pointers_to(entries);
  environ = variables.data();  // so that its PATH is the one searched
  Signals::unblock_all();
  // execvp would give a Python file that lacks a #! line to the shell.
  const bool is_script = words[0].ends_with(".py") && words[0].find('/') != std::string::npos;
  (is_script ? execv : execvp)(words[0].c_str(), pointers_to(words).data());
  const int code = errno;
  write_all(STDERR_FILENO,
            fmt::format("roundel: cannot run {}: {}\n", cited(words[0]), error_text(code)));
  _exit(code == ENOENT ? 127 : 126);
}

pid_t spawn(const Spawn& request) {
  const pid_t parent = getpid();
  const pid_t child = checked(fork(), "fork");
  if (child != 0) {
    if (!request.leads_session) setpgid(child, child);  // before it is signalled
    return child;
  }
  request.leads_session ? setsid() : setpgid(0, 0);
  prctl(PR_SET_PDEATHSIG, request.signal_when_orphaned);
  if (getppid() != parent) _exit(1);
  dup2(request.input, STDIN_FILENO);
  dup2(request.output, STDOUT_FILENO);
  dup2(request.errors, STDERR_FILENO);
  // A shell ignores these in what it starts with &, and Python then would too.
  for (const int number : {SIGINT, SIGQUIT}) std::signal(number, SIG_DFL);
  exec_program(request.arguments, request.environment);
}

Exit Exit::from_wait_status(int status) {
  return WIFSIGNALED(status) ? Exit{0, WTERMSIG(status)} : Exit{WEXITSTATUS(status), 0};
}

std::string signal_name(int number) {
  static const std::map<int, std::string> names{
      {SIGABRT, "SIGABRT"}, {SIGBUS, "SIGBUS"},   {SIGFPE, "SIGFPE"},   {SIGHUP, "SIGHUP"},
      {SIGILL, "SIGILL"},   {SIGINT, "SIGINT"},   {SIGKILL, "SIGKILL"}, {SIGPIPE, "SIGPIPE"},
      {SIGQUIT, "SIGQUIT"}, {SIGSEGV, "SIGSEGV"}, {SIGTERM, "SIGTERM"}, {SIGUSR1, "SIGUSR1"},
      {SIGUSR2, "SIGUSR2"}, {SIGXCPU, "SIGXCPU"}};
  const auto name = names.find(number);
  return name == names.end() ? fmt::format("signal {}", number) : name->second;
}

std::optional<Exit> reap(pid_t child) {
  std::optional<Exit> exit;
  int status = 0;
  for (pid_t ended = 0; (ended = waitpid(-1, &status, WNOHANG)) > 0;) {
    if (ended == child) exit = Exit::from_wait_status(status);
  }
  return exit;
}

std::optional<Exit> reap_only(pid_t child) {
  int status = 0;
  if (waitpid(child, &status, WNOHANG) != child) return {};
  return Exit::from_wait_status(status);
}

bool has_been_stopped(pid_t child) {
  siginfo_t change{};
  return waitid(P_PID, child, &change, WSTOPPED | WNOHANG) == 0 && change.si_pid == child;
}

Capture::Capture(const Words& arguments, const Environment& environment)
    : command_(join_shell_words(arguments)), deadline_(now() + 60s) {
  Pipe output = Pipe::open();
  Pipe errors = Pipe::open();
  const Descriptor nothing(open("/dev/null", O_RDONLY | O_CLOEXEC));
  id_ = spawn({arguments, environment, nothing.get(), output.writer.get(), errors.writer.get(),
               SIGKILL, true});
  output_ = std::move(output.reader);
  errors_ = std::move(errors.reader);
}

Capture::~Capture() {
  if (id_ == 0) return;
  kill(id_, SIGKILL);  // it may not lead its process group yet
  killpg(id_, SIGKILL);
  waitpid(id_, nullptr, 0);
}

Time Capture::watch(Poll& poll) {
  poll.on(output_.get(), [this] { captured_.output += output_.read_some(); });
  poll.on(errors_.get(), [this] { captured_.errors += errors_.read_some(); });
  return output_.is_open() || errors_.is_open() ? deadline_ : now() + 1ms;
}

std::optional<Captured> Capture::result() {
  if (now() >= deadline_ || captured_.output.size() + captured_.errors.size() >= 64 << 20) {
    throw LaunchError(fmt::format(
        "`{}` was stopped, since it ran for over a minute or printed over 64 MiB", command_));
  }
  if (output_.is_open() || errors_.is_open()) return {};
  const std::optional<Exit> exit = reap_only(id_);
  if (!exit) return {};
  id_ = 0;
  captured_.status = exit->status();
  return std::move(captured_);
}

Captured capture(const Words& arguments, const Environment& environment) {
  for (Capture running(arguments, environment);;) {
    Poll poll;
    poll.wait_until(running.watch(poll));
    if (std::optional<Captured> captured = running.result()) return std::move(*captured);
  }
}

}  // namespace roundel::launcher
