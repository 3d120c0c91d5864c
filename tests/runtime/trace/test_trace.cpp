// The step meter, the timeline, and how their data reaches rank 0.
#include <doctest/doctest.h>

#include <nlohmann/json.hpp>
#include <numeric>
#include <random>

#include "tests/support/gpu_world.hpp"
#include "tests/support/oob_only_transport.hpp"

namespace roundel::test {
namespace {

using nlohmann::json;
using trace::Phase;
using trace::StepMeter;
using trace::TimelineEvent;

json json_in(const std::filesystem::path& file) { return json::parse(std::ifstream(file)); }

std::size_t count_events(const json& events, const char* field, const char* value) {
  return std::ranges::count_if(events,
                               [=](const json& one) { return one.value(field, "") == value; });
}

Clock::time_point pretend_time;
Clock::time_point pretend_now() { return pretend_time; }
void advance_clock(int seconds) { pretend_time += std::chrono::seconds(seconds); }

struct Total {
  std::uint64_t sum;
  void merge(const Total& other) { sum += other.sum; }
};

}  // namespace

TEST_CASE("a series stays bounded, and each row has exactly its entries") {
  trace::Series<Total> series;
  for (std::uint64_t entry = 0; entry < 100'000; ++entry) series.add({entry});
  REQUIRE(series.width() == 1024);
  REQUIRE(series.rows().size() == 98);
  for (std::uint64_t first = 0; const Total& row : series.rows()) {
    const std::uint64_t end = std::min<std::uint64_t>(first + 1024, 100'000);
    CHECK(row.sum == (first + end - 1) * (end - first) / 2);
    first = end;
  }
}

TEST_CASE("the meter counts each second of a step in its phase") {
  StepMeter meter(pretend_now);
  for (int step = 0; step < 5; ++step) {
    advance_clock(2);
    meter.enter(Phase::kData);
    advance_clock(1);
    meter.enter(Phase::kEvaluation);
    advance_clock(4);
    meter.begin_forward(32);
    meter.count_transfers(1);  // overlaps with compute, so it does not count
    advance_clock(3);
    meter.count_transfers(-1);
    {
      const StepMeter::Blocked blocked(&meter);
      advance_clock(5);
      meter.count_transfers(1);
      advance_clock(6);
      meter.count_transfers(-1);
    }
    meter.end_step(7);
  }
  const trace::StepRecord record = meter.record();
  CHECK(record.warm_up_seconds == 3 * 21);
  REQUIRE(record.steps.entries() == 2);
  CHECK(record.steps.rows()[1].seconds == trace::PhaseSeconds{1, 2, 3, 4, 5, 6});
  CHECK(record.steps.rows()[1].samples == 32);
}

TEST_CASE("with no probe, an allreduce that keeps recurring marks the steps") {
  for (const int others : {0, 3, 200}) {
    const ScratchFolder folder;
    run_ranks({0}, {{"ROUNDEL_REPORT", folder.path / "report.html"}}, [&](Runtime& runtime) {
      const auto reduce = [&](std::size_t size, const std::string& name) {
        std::vector<float> values(size);
        runtime.submit(sum_of(values, name), Then::kWait).wait();
      };
      for (int twice = 0; twice < 2; ++twice) reduce(30, "statistics");
      for (int step = 0; step < 60; ++step) {
        reduce(20, "weight");
        for (int other = 0; other < others; ++other) reduce(10, std::to_string(other));
      }
      const std::uint64_t steps = runtime.tracer().meter()->record().steps.entries();
      CHECK(steps >= 60 - 16 - 1 - 3);  // less the wrong marker's time, the first sight and warm-up
      CHECK(steps < 60);
    });
  }
}

TEST_CASE("on a GPU the meter has the device's times, and never waits for them") {
  GpuWorld{.hosts = {0}}.run([](GpuRank me) {
    const GpuProgram program(me.runtime, me.gpu);
    Queue& queue = *me.gpu.queue_of(program.stream().handle());
    StepMeter meter(pretend_now);  // on whose clock the host takes no time
    meter.follow(program.stream());
    std::promise<void> gate = queue.hold();
    for (int step = 0; step < 6; ++step) {
      meter.begin_forward(1);
      queue.push([] { std::this_thread::sleep_for(std::chrono::milliseconds(5)); });
      meter.end_step(1);
    }
    CHECK(meter.record().steps.entries() == 0);
    gate.set_value();
    program.synchronize();
    meter.end_step(1);
    const trace::StepRecord record = meter.record();
    REQUIRE(record.steps.entries() == 3);
    for (const trace::Steps& step : record.steps.rows()) CHECK(step.seconds[2] >= 0.005);
  });
}

TEST_CASE("a clock that is far off and drifts is followed to within a round") {
  const ScratchFolder folder;
  trace::Timeline timeline;
  timeline.open(folder.path / "trace", false, 0);
  std::mt19937 random(3);
  const auto theirs = [](trace::Nanoseconds time) { return time + time / 5000 - 9'000'000'000; };
  constexpr trace::Nanoseconds kSecond = 1'000'000'000;
  for (std::uint64_t round = 1; round <= 200; ++round) {
    const trace::Nanoseconds round_time = static_cast<trace::Nanoseconds>(round) * kSecond;
    const auto latency = [&] { return static_cast<trace::Nanoseconds>(random() % 50'000); };
    timeline.add(0, "a",
                 {{TimelineEvent::Type::kRoundEnded, round, round_time + latency(),
                   round_time - latency()}});
    timeline.add(1, "b",
                 {{TimelineEvent::Type::kRoundEnded, round, theirs(round_time + latency()),
                   theirs(round_time - latency())},
                  {TimelineEvent::Type::kSubmitted, round, theirs(round_time)},
                  {TimelineEvent::Type::kDone, round, theirs(round_time)}});
  }
  timeline.flush();
  double round = 0;
  for (const json& event : json_in(folder.path / "trace")) {
    if (event.value("name", "") != "NEGOTIATE_BARRIER") continue;
    CHECK(std::abs(event["ts"].get<double>() - 1e6 * ++round) <= 100);
  }
  CHECK(round == 200);
}

TEST_CASE("a timeline has a bounded number of rows, whose spans never overlap") {
  const ScratchFolder folder;
  trace::Timeline timeline;
  timeline.open(folder.path / "trace", false, 0);
  for (std::uint64_t id = 1; id < trace::Timeline::kMostRows + 50; ++id) {
    timeline.add(
        0, "a",
        {{TimelineEvent::Type::kSubmitted, id, 0, 0, Kind::kAllreduce, std::to_string(id)}});
    if (id > 1) timeline.add(0, "a", {{TimelineEvent::Type::kDone, id - 1}});
  }
  timeline.flush();
  std::ifstream file(folder.path / "trace");
  std::size_t rows = 0;
  for (std::string line; std::getline(file, line);)
    rows += line.find("sort_index") != std::string::npos ? 1 : 0;
  CHECK(rows == 1 + trace::Timeline::kMostRows + 2);
}

TEST_CASE("a timeline that is cut at any page lacks only its closing bracket") {
  const ScratchFolder folder;
  trace::Timeline timeline;
  timeline.open(folder.path / "trace", false, 0);
  for (std::uint64_t id = 1; id < 200; ++id) {
    timeline.add(
        0, "a",
        {{TimelineEvent::Type::kSubmitted, id, 0, 0, Kind::kAllreduce, std::string(id, 'n')}});
    if (id % 7 == 0) timeline.flush();
  }
  std::string text;
  std::getline(std::ifstream(folder.path / "trace"), text, ']');
  REQUIRE(text.size() > 40'960);
  for (std::size_t cut = 4096; cut < text.size(); cut += 4096)
    CHECK(json::accept(text.substr(0, cut) + ']'));
}

TEST_CASE("a timeline that cannot be written says so, and the old one goes on") {
  const ScratchFolder folder;
  trace::Timeline timeline;
  timeline.open(folder.path / "trace", false, 0);
  CHECK_THROWS_WITH_AS(timeline.open(folder.path / "no/trace", false, 0),
                       doctest::Contains("No such file"), UsageError);
  CHECK(timeline.path() == folder.path / "trace");
  CHECK_THROWS_WITH_AS(timeline.open("/dev/full", false, 0), doctest::Contains("No space"),
                       UsageError);
}

TEST_CASE("every rank's events and steps reach rank 0, whoever leaves first") {
  for (const int slowest : {0, 2}) {
    const ScratchFolder folder;
    const Environment environment{{"HOROVOD_TIMELINE", folder.path / "trace"},
                                  {"ROUNDEL_REPORT", folder.path / "report.html"}};
    run_ranks({0, 0, 2}, environment, [&](Runtime& runtime) {
      std::vector<float> values(4);
      for (int step = 0; step < 300; ++step)
        runtime.submit(sum_of(values, "w"), Then::kCompute).wait();
      if (runtime.placement().rank == slowest) std::this_thread::sleep_for(3 * kTick);
    });
    const json events = json_in(folder.path / "trace");
    CHECK(count_events(events, "name", "ALLREDUCE") == 900);
    CHECK(count_events(events, "ph", "E") == 1800);
    const json report = json_in(folder.path / "report.json");
    REQUIRE(report["ranks"].size() == 3);
    for (const json& rank : report["ranks"]) {
      const std::vector<int> steps = rank["rows"]["steps"];
      CHECK(std::accumulate(steps.begin(), steps.end(), 0) == 300 - 1 - 3);
    }
  }
}

TEST_CASE("rank 0 collects the records of 27,600 ranks with one message to each") {
  /// A transport whose messages the test delivers and reads.
  struct Mailbox final : OobOnlyTransport {
    using OobOnlyTransport::OobOnlyTransport;
    void send_oob(OobQueue /*queue*/, int /*to*/, std::string text) override {
      sent.push_back(std::move(text));
    }
    std::optional<OobMessage> receive_oob(OobQueue /*queue*/) override {
      return senders == 0 ? std::nullopt : std::optional(OobMessage{senders--, update});
    }

    int senders = 0;  // ranks 1 to this each have `update` to deliver
    std::string update;
    std::vector<std::string> sent;
  };
  constexpr int kSize = 27'600;
  const ScratchFolder folder;
  const Settings settings = Settings::read({{"ROUNDEL_REPORT", folder.path / "report.html"}});
  const auto trace_on = [&](Mailbox& mailbox) {
    GpuBinding binding({}, 0);
    trace::Tracer tracer(settings, {.rank = mailbox.rank(), .size = kSize}, {settings, 0}, binding);
    tracer.begin([&] { tracer.exchange_messages(mailbox); });
    tracer.stop();
  };
  Mailbox other(1);
  trace_on(other);
  REQUIRE(other.sent.size() == 1);
  Mailbox collector(0);
  collector.senders = kSize - 1;
  collector.update = other.sent.front();
  trace_on(collector);
  CHECK(collector.sent.size() == kSize - 1);
  std::ifstream file(folder.path / "report.json");
  int records = 0;
  for (std::string line; std::getline(file, line);) ++records;
  CHECK(records == kSize);
}

TEST_CASE("rank 0 alone can start and stop the timeline for all") {
  const ScratchFolder folder;
  run_ranks({0, 1}, {}, [&](Runtime& runtime) {
    const bool leads = runtime.placement().rank == 0;
    std::vector<float> values(1);
    if (leads) runtime.tracer().start_timeline(folder.path / "trace", false);
    while (!runtime.tracer().events().is_on()) std::this_thread::yield();
    runtime.submit(sum_of(values), Then::kWait).wait();
    Request unequal = sum_of(values, "bad");
    unequal.prescale = leads ? 1 : 2;
    CHECK_THROWS(runtime.submit(std::move(unequal), Then::kWait).wait());
    runtime.submit({}, Then::kWait).wait();
    if (leads) runtime.tracer().stop_timeline();
    while (runtime.tracer().events().is_on()) std::this_thread::yield();
  });
  const json events = json_in(folder.path / "trace");
  for (const char* name : {"ALLREDUCE", "ERROR"}) CHECK(count_events(events, "name", name) == 2);
}

}  // namespace roundel::test
