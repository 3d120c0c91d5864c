// Tests of merging the ranks' output into whole lines.
#include "common/text.hpp"
#include "launcher/job/line_merger.hpp"
#include "tests/launcher/support.hpp"

namespace roundel::launcher {
namespace {

/// A LineMerger whose output is recorded, with a clock that moves only when told to.
struct Recording {
  explicit Recording(bool is_terminal)
      : merger(
            is_terminal, [](int id) { return std::to_string(id) + "> "; },
            [this](int /*descriptor*/, std::string_view more) { text += more; }) {}

  void write(int id, std::string_view more) { merger.write({id, 1}, more, time); }
  void pause() { merger.flush(time += LineMerger::kPartialLineDelay); }

  std::string text;
  LineMerger merger;
  Time time{};
};

}  // namespace

TEST_CASE("lines that arrive in any pieces come out whole, in each writer's order") {
  Rng rng(8);
  for (int trial = 0; trial < 200; ++trial) {
    Words sent(3);
    for (std::string& text : sent)
      text = rng.concatenation({"word", " ", "\n", "\n", "\xFF"}, 30) + "\n";
    Recording recording(trial % 2 == 0);
    for (Words left = sent; left != Words(3);) {
      const int id = rng.from(0, 2);
      const auto size = static_cast<std::size_t>(rng.from(0, 9));
      recording.write(id, left[id].substr(0, size));
      left[id].erase(0, size);
    }
    Words received(3);
    recording.text.pop_back();
    for (const std::string_view line : split(recording.text, '\n')) {
      received.at(line.at(0) - '0').append(line.substr(3)).append("\n");
    }
    CHECK(received == sent);
  }
}

TEST_CASE("half a line is shown after a moment, and goes on where it can") {
  Recording recording(false);
  recording.write(0, "name? ");
  CHECK(recording.text.empty());
  recording.pause();
  CHECK(recording.text == "0> name? ");
  recording.write(0, "x\r\nloading");
  recording.pause();
  recording.write(1, "other\n");
  recording.write(0, " done\nlast");
  recording.merger.finish();
  CHECK(recording.text == "0> name? x\n0> loading\n1> other\n0>  done\n0> last\n");
}

TEST_CASE("a progress bar keeps to one line, with its tag") {
  for (const char* frames : {"\r10%\r50%\r100%\n", "10%\r50%\r100%\r\n"}) {
    Recording recording(false);
    for (const char character : std::string_view(frames)) recording.write(0, {&character, 1});
    CHECK(recording.text == "0> 10%\r0> 50%\r0> 100%\n");
  }
}

TEST_CASE("on a terminal, other lines go above a bar; in a file, below it") {
  for (const bool is_terminal : {true, false}) {
    Recording recording(is_terminal);
    recording.write(0, "\r10%");
    recording.pause();
    recording.write(1, "note\n");
    recording.write(0, "\r50%\n");
    CHECK(recording.text ==
          (is_terminal ? "0> 10%\r\x1b[K1> note\n0> 10%\r0> 50%\n" : "0> 10%\n1> note\n0> 50%\n"));
  }
}

TEST_CASE("the bars of several ranks share a line, and each leaves its last state") {
  Recording recording(false);
  for (const int id : {0, 1}) {
    recording.write(id, "\r100%");
    recording.pause();
  }
  for (const int id : {0, 1}) recording.write(id, "\n");
  CHECK(recording.text == "0> 100%\r1> 100%\r0> 100%\n1> 100%\n");
}

}  // namespace roundel::launcher
