#include "runtime/watchdog/submitters.hpp"

#include <atomic>
#include <utility>

namespace roundel::watchdog {
namespace {

// These are trivial types, so that the fast path runs no constructor.
thread_local bool is_helper = false;
thread_local std::uint64_t last_enrolled_with = 0;

std::shared_ptr<const std::thread::id>& own_token() {
  thread_local std::shared_ptr<const std::thread::id> token;
  return token;
}

std::uint64_t new_id() {
  static std::atomic<std::uint64_t> last{0};
  return ++last;
}

}  // namespace

void become_helper_thread() { is_helper = true; }
bool is_helper_thread() { return is_helper; }

HelperScope::HelperScope() : was_helper_(std::exchange(is_helper, true)) {}
HelperScope::~HelperScope() { is_helper = was_helper_; }

Submitters::Submitters() : id_(new_id()) {}

void Submitters::enrol() {
  if (last_enrolled_with == id_ || is_helper) return;
  last_enrolled_with = id_;
  own_token() = std::make_shared<const std::thread::id>(std::this_thread::get_id());
  const std::lock_guard lock(mutex_);
  std::erase_if(tokens_, [](const ThreadToken& token) { return token.expired(); });
  tokens_.emplace_back(own_token());
}

void Submitters::retire() {
  if (last_enrolled_with != id_) return;
  last_enrolled_with = 0;
  own_token().reset();
}

std::vector<std::thread::id> Submitters::alive() const {
  std::vector<std::thread::id> threads;
  const std::lock_guard lock(mutex_);
  for (const ThreadToken& token : tokens_) {
    if (const auto thread = token.lock()) threads.push_back(*thread);
  }
  return threads;
}

}  // namespace roundel::watchdog
