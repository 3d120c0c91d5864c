// The reducer of a PyTorch optimizer: it turns autograd's hooks into the state machine's events,
// and gives the machine's buckets their tensors.
#pragma once

#include <mutex>

#include "bindings/native/reducer/outline.hpp"
#include "bindings/native/reducer/parameter.hpp"
#include "bindings/native/work.hpp"
#include "runtime/api/gradient_exchange.hpp"

namespace roundel::python {

/// Drives a reducer::Reducer from PyTorch, and is known to Python as _core.Reducer. An ordinary
/// step runs no Python code from here; the subclass in reducer.py handles the rarer cases. It needs
/// the GIL, and is called by one thread at a time: the program's, or autograd's while the program
/// waits. Two threads run the hooks at once only if there are parameters on both the CPU and a GPU.
class PyReducer final : public reducer::Optimizer, public GradientExchange {
 public:
  /// `buckets` has the process set and the arithmetic.
  explicit PyReducer(const Request& buckets);

  /// The reducer that currently reduces the parameter's gradient, or null.
  static PyReducer* owner_of(const PyParameter& parameter);
  /// Autograd's hooks, which run before and after it accumulates into the parameter's gradient.
  static void before_accumulation(PyParameter& parameter);
  static void after_accumulation(PyParameter& parameter);

  [[nodiscard]] reducer::Reducer& machine() { return machine_; }
  /// Sets the optimizer's Outline, and the collections.Counter in which syncs are counted by name.
  void follow(std::shared_ptr<Outline> outline, nb::object syncs) {
    self_ = nb::find(this);
    outline_ = std::move(outline);
    syncs_ = std::move(syncs);
  }
  /// Calls Reducer::settle(), and makes the calling thread the leading thread.
  void settle();
  /// Takes part in syncs until every member is in step(). Python then does any checks that
  /// are called for.
  void finish_for_step(bool trusts_replaced);
  /// Reports an event to the state machine, and waits for any communication that it starts.
  template <typename Event>
  void run(Event event) {
    event();
    drive(machine_);
  }

  /// EndOfTask calls the first when a backward pass ends, and the second when it raises.
  void end_task();
  void drop_task();

  /// Whether gradients need Python's help to be sent, as compressed and complex ones do.
  bool needs_packing = false;
  std::uint64_t ended_passes = 0;

 private:
  std::string name() override;
  void refresh() override;
  void count_sync() override;
  std::int64_t pass_number() override { return autograd().task(); }
  bool has_loss_scaler() override;
  void warn(const std::string& message) override;
  void measure() override;
  double growth(const reducer::Parameter* ignored) override;

  void send_bucket(const std::shared_ptr<const reducer::Plan>& plan, std::size_t index,
                   reducer::Contents contents, bool computes_next) override;
  bool send_extras(std::span<reducer::Parameter* const> sparse) override;
  void end_sync() override;
  bool wait(const Work& work, Defer defer) override;
  void wait_for_buckets() override;
  bool wait_for_extras(Defer defer) override;

  /// Has autograd report the end of the pass, or nested pass, that is under way.
  void await_end_of_task();
  void follow_stream(int gpu);
  [[nodiscard]] nb::object current_session() const {
    return nb::getattr(sessions_, autograd().current);
  }
  template <typename... Arguments>
  nb::object call_packer(const char* method, const Arguments&... arguments) {
    return autograd().call_uncompiled(self_.attr("packer"), method, arguments...);
  }
  void import_bucket(std::span<const reducer::Entry> bucket, reducer::Contents contents,
                     Keepalive& keepalive);

  reducer::Reducer machine_;
  nb::handle self_;  // the Python object that this is part of
  std::shared_ptr<Outline> outline_;
  nb::object syncs_;  // a Counter, by name
  nb::object name_;
  nb::object sessions_ = nb::module_::import_("roundel._session");
  std::mutex hook_mutex_;
  std::vector<std::int64_t> tasks_;       // autograd's numbers for the pass and those nested in it
  std::optional<std::uintptr_t> stream_;  // of the pass's last accumulation on a GPU
  std::vector<Operand> tensors_;          // of the bucket that is being sent
  std::vector<std::optional<PyWork>> sent_;  // by bucket
  bool has_packed_ = false;                  // in this sync
};

/// The callback that autograd runs when a backward pass ends. If the pass raises, autograd destroys
/// the callback without calling it, which is the only way to learn of the failure. It needs the
/// GIL.
class EndOfTask {
 public:
  explicit EndOfTask(nb::object reducer) : reducer_(std::move(reducer)) { ++queued; }
  EndOfTask(EndOfTask&&) = default;
  ~EndOfTask();

  void operator()();

  static inline int queued = 0;  // how many are yet to be called or destroyed

 private:
  nb::object reducer_;
};

}  // namespace roundel::python
