// How settings are read from the environment, and compared between ranks.
#include <doctest/doctest.h>

#include <fstream>
#include <sstream>

#include "runtime/startup/rank_context.hpp"
#include "tests/support/thread_world.hpp"

namespace roundel::test {
namespace {

std::string error_for(const Environment& environment) {
  return message_of<UsageError>(
      [&] { check_settings(claims_about(Settings::read(environment), 0)); });
}

}  // namespace

TEST_CASE("sizes are read as people write them") {
  for (const char* text : {"67108864", "64M", "64m", "64MB", "64MiB", " 64 M\r", "65536K"}) {
    const Settings settings = Settings::read({{"ROUNDEL_FUSION_THRESHOLD", text}});
    CHECK(settings.errors.empty());
    CHECK(settings.fusion_threshold == 67108864);
  }
  CHECK(Settings::read({{"ROUNDEL_FUSION_THRESHOLD", ""}}).fusion_threshold == 134217728);
}

TEST_CASE("a HOROVOD_ variable is read, and a ROUNDEL_ one overrides it") {
  Environment environment{{"HOROVOD_CACHE_CAPACITY", "7"}, {"HOROVOD_LOG_LEVEL", "DEBUG"}};
  CHECK(Settings::read(environment).cache_capacity == 7);
  CHECK(kLogLevels.at(Settings::read(environment).log_level) == "debug");
  environment["ROUNDEL_CACHE_CAPACITY"] = "9";
  CHECK(Settings::read(environment).cache_capacity == 9);
}

TEST_CASE("a malformed value is named, with what would be right") {
  for (const std::string text :
       {"lots", "-1", "1.5M", "64X", "0x40", "1e6", "99999999999999999999", "17179869184G"}) {
    CHECK(error_for({{"HOROVOD_FUSION_THRESHOLD", text}}) ==
          "bad setting: rank 0 has HOROVOD_FUSION_THRESHOLD='" + text +
              "', which must be a size from 0 bytes to 1024G, such as 65536 or 64K");
  }
  CHECK(error_for({{"ROUNDEL_SHM_CHUNK_SIZE", "0"}}).find("from 64 bytes") != std::string::npos);
  CHECK(error_for({{"ROUNDEL_CACHE_CAPACITY", "1K"}}).find("whole number") != std::string::npos);
  CHECK(error_for({{"ROUNDEL_SHARED_MEMORY", "2"}}).find("0 or 1") != std::string::npos);
  CHECK(error_for({{"ROUNDEL_LOG_LEVEL", "loud"}}).find("one of trace") != std::string::npos);
}

TEST_CASE("a misspelt variable gets a warning") {
  CHECK(Settings::read({{"ROUNDEL_FUSION", "1"}, {"ROUNDEL_LOG_LEVEL", "info"}}).warnings ==
        std::vector<std::string>{
            "ROUNDEL_FUSION is not a setting, and is ignored. Check its spelling, or unset it"});
}

TEST_CASE("ROUNDEL_NCCL_RING gets a warning if NCCL_ALGO contradicts it") {
  CHECK(Settings::read({{"ROUNDEL_NCCL_RING", "1"}, {"NCCL_ALGO", "RING"}}).warnings.empty());
  CHECK(Settings::read({{"NCCL_ALGO", "Tree"}}).warnings.empty());
  CHECK(Settings::read({{"ROUNDEL_NCCL_RING", "1"}, {"NCCL_ALGO", "Tree"}}).warnings.size() == 1);
}

TEST_CASE("a bad or differing setting on one rank fails init on all") {
  const std::map<std::string, std::string> expected{
      {"5",
       "ROUNDEL_CACHE_CAPACITY (or HOROVOD_CACHE_CAPACITY): ranks 0, 2 have 131072; rank 1 has 5"},
      {"many", "rank 1 has ROUNDEL_CACHE_CAPACITY='many'"}};
  for (const auto& entry : expected) {
    auto transports = thread_transports({0, 0, 0});
    run_threads(3, [&](std::size_t rank) {
      Environment environment;
      if (rank == 1) environment["ROUNDEL_CACHE_CAPACITY"] = entry.first;
      CHECK_THROWS_WITH_AS(Runtime(std::move(transports[rank]), environment),
                           doctest::Contains(entry.second.c_str()), UsageError);
    });
  }
}

TEST_CASE("the manual has every setting, with its default and help") {
  std::ostringstream page;
  page << std::ifstream(ROUNDEL_SOURCE_DIR "/docs/settings.md").rdbuf();
  for (const SettingInfo& setting : setting_table()) {
    std::ostringstream row;
    row << "| `ROUNDEL_" << setting.name << "` |";
    if (!setting.fallback.empty()) row << " `" << setting.fallback << "`";
    row << " | " << setting.help;
    CHECK_MESSAGE(page.str().find(row.str()) != std::string::npos, row.str());
  }
}

}  // namespace roundel::test
