// Tests of the flags, the config file and shell quoting.
#include <fmt/format.h>

#include "common/text.hpp"
#include "launcher/input/config_file.hpp"
#include "launcher/job/protocol.hpp"
#include "launcher/system/process.hpp"
#include "launcher/system/scratch_file.hpp"
#include "tests/launcher/support.hpp"

namespace roundel::launcher {
namespace {

Environment config_variables(const std::string& text) {
  return parse_config(text, "c.yaml").tunings.variables();
}

}  // namespace

TEST_CASE("flags are spelt as for horovodrun, and end where the command starts") {
  for (const char* line :
       {"-np 3", "-np=3", "-np3", "-n 3", "--num-proc 3", "--num-p=3", "-np 1 -np 3"}) {
    CAPTURE(line);
    CHECK(options_from(line).ranks == 3);
  }
  const Options options = options_from("-p22 --mpi-args='-x A' --verb python -np 2 --help");
  CHECK(options.command == Words{"python", "-np", "2", "--help"});
  CHECK(options.ssh_arguments == Words{"-p", "22"});
  CHECK(options.mpi_arguments == Words{"-x", "A"});
  CHECK(options.verbose);
  CHECK(options_from("--mpi-args --tag-output x").mpi_arguments == Words{"--tag-output"});
  CHECK(options_from("--mpi-args= x").command == Words{"x"});
  CHECK(options_from("-- -odd").command == Words{"-odd"});
  CHECK(options_from("--network-interface a --network-interfaces b,c").interfaces ==
        Words{"a", "b", "c"});
  CHECK(options_from("--gpus 0,2-3").gpus == std::vector{0, 2, 3});
  CHECK(options_from("-v").reply == ROUNDEL_VERSION "\n");
}

TEST_CASE("a bad flag is named") {
  for (const auto& [line, message] : std::vector<std::pair<const char*, const char*>>{
           {"--hostfle x", "did you mean --hostfile?"},
           {"--np 3", "did you mean -np?"},
           {"--epochs 3", "If it is for your program, put it after the command"},
           {"--host x", "could be any of"},
           {"-np", "-np takes 1 value"},
           {"--tcp=1", "--tcp takes no value"},
           {"-np 0", "-np: '0' is not a whole number from 1 to 1000000"},
           {"-np python", "'python' is not a whole number"},
           {"--gpus 0,0", "repeats a GPU"},
           {"--gpus all", "not a list of GPUs"},
           {"-H a --hostfile b", "--hosts cannot be used with --hostfile"},
           {"--autotune --no-autotune", "--autotune cannot be used with --no-autotune"},
           {"--hostfile /", "cannot read the host file /: Is a directory"},
           {"--hostfile /dev/zero", "over the limit of 64 MiB"},
           {"--fusion-threshold-mb -1", "--fusion-threshold-mb must be a whole number"},
           {"--cycle-time-ms nan", "must be a number"},
           {"--autotune-gaussian-process-noise 1.5", "from 0 to 1"},
           {"--log-level loud", "one of trace"},
           {"--mpi-args=\"'\"", "not closed"},
           {"-i 'k;id'", "cannot pass on"},
           {"--network-interface '$(id)'", "cannot pass on"}}) {
    const std::string flags = line;
    const std::string expected = message;
    CHECK_REFUSED(options_from(flags), expected.c_str());
  }
}

TEST_CASE("every flag of horovodrun is accepted, and each that does nothing says so once") {
  const std::string idle =
      "--gloo --disable-cache --cycle-time-ms 3.5 --hierarchical-allreduce "
      "--no-hierarchical-allgather --torus-allreduce --autotune --autotune-log-file a.csv "
      "--autotune-warmup-samples 1 --autotune-steps-per-sample 2 "
      "--autotune-bayes-opt-max-samples 3 "
      "--autotune-gaussian-process-noise 0.5 "
      "--num-nccl-streams 6 --thread-affinity 7 --gloo-timeout-seconds 8 ";
  const Options options = options_from(
      idle + idle +
      "--fusion-threshold-mb 3000 --cache-capacity 0 --start-timeout 40 --log-level INFO --tcp "
      "--log-hide-timestamp -prefix-timestamp --slots-per-host 2 --output-filename out "
      "--no-stall-check --stall-check-warning-time-seconds 4 --stall-check-shutdown-time-seconds 5 "
      "--min-np 1 --max-np 2 --elastic-timeout 9 --reset-limit 1 --blacklist-cooldown-range 1 10 "
      "--timeline-filename t.json --timeline-mark-cycles --mpi-threads-disable "
      "--binding-args= --host-discovery-script ./hosts -i ~/key train");
  CHECK(options.command == Words{"train"});
  std::string notes;
  for (const std::string& note : options.notes) notes += note + " ";
  std::replace(notes.begin(), notes.end(), ',', ' ');
  const std::vector<std::string_view> said = words_of(notes);
  int named = 0;
  for (const std::string_view flag : words_of(idle)) {
    if (!flag.starts_with("--")) continue;
    ++named;
    CHECK_MESSAGE(std::count(said.begin(), said.end(), flag) == 1, flag);
  }
  CHECK(std::count_if(said.begin(), said.end(), [](auto word) { return word[0] == '-'; }) == named);
  for (const auto& [name, value] : Environment{{"HOROVOD_FUSION_THRESHOLD", "3145728000"},
                                               {"ROUNDEL_FUSION_THRESHOLD", "3145728000"},
                                               {"ROUNDEL_CACHE_CAPACITY", "0"},
                                               {"ROUNDEL_LOG_HIDE_TIME", "1"},
                                               {"ROUNDEL_MPI_THREADS_DISABLE", "1"},
                                               {"HOROVOD_CYCLE_TIME", "3.5"},
                                               {"ROUNDEL_CYCLE_TIME", ""},
                                               {"ROUNDEL_TIMELINE", "t.json"},
                                               {"ROUNDEL_TIMELINE_MARK_CYCLES", "1"},
                                               {"HOROVOD_HIERARCHICAL_ALLGATHER", "0"},
                                               {"HOROVOD_STALL_CHECK_DISABLE", "1"},
                                               {"HOROVOD_AUTOTUNE_LOG", "a.csv"},
                                               {"NCCL_IB_DISABLE", "1"}}) {
    CHECK(std::string(value_of(options.variables, name)) == value);
  }
  CHECK(options_from("--autotune-log-file a --timeline-mark-cycles").variables.empty());
}

TEST_CASE("flags win over the config file, wherever they stand") {
  const std::string path = std::filesystem::temp_directory_path() / random_token();
  const ScratchFile file(path,
                         "controller: MPI\nparams: {fusion_threshold_mb: 1, cache_capacity: 7}");
  const Options options = options_from("--cache-capacity 9 --config-file " + path);
  CHECK(options.launcher_choice == Options::LauncherChoice::kMpirun);
  CHECK(options.variables.at("ROUNDEL_FUSION_THRESHOLD") == "1048576");
  CHECK(options.variables.at("ROUNDEL_CACHE_CAPACITY") == "9");
}

TEST_CASE("a bad config file cites the line") {
  CHECK(config_variables("# nothing\nparams:\nlogging:\n  level:\n").empty());
  for (
      const auto& [text, message] : std::vector<std::pair<const char*, const char*>>{
          {"params:\n  cache_capcity: 1",
           "c.yaml:2: there is no key 'params.cache_capcity'; did you mean params.cache_capacity?"},
          {"\nloging:\n  level: info", "c.yaml:2: there is no key 'loging'; did you mean logging?"},
          {"params:\ncache_capacity: 1", "it belongs, indented, under params"},
          {"params:\n  cache_capacity: 1\n  cache_capacity: 2",
           "c.yaml:3: 'params.cache_capacity' is given twice"},
          {"params:\n  cache_capacity: [1]", "single value"},
          {"params: 3", "params must hold"},
          {"- a", "the file must hold"},
          {"[a]: 1", "there is no key"},
          {"autotune:\n  enabled: maybe", "c.yaml:2: autotune.enabled must be true or false"},
          {"controller: nccl", "mpi or gloo"},
          {"params:\n\tcache_capacity: 1", "indent with spaces"},
          {"params: {", "not YAML"}}) {
    const std::string file = text;
    const std::string expected = message;
    CHECK_REFUSED(config_variables(file), expected.c_str());
  }
}

TEST_CASE("any config file sets what the same flags would, and any misspelt key is named") {
  struct Case {
    std::string section, key, value, flag;
  };
  const std::vector<Case> cases{{"params", "fusion_threshold_mb", "32", "--fusion-threshold-mb 32"},
                                {"params", "cycle_time_ms", "2.5", "--cycle-time-ms 2.5"},
                                {"params", "torus_allreduce", "no", "--no-torus-allreduce"},
                                {"autotune", "enabled", "True", "--autotune"},
                                {"autotune", "log_file", "'a b'", "--autotune-log-file 'a b'"},
                                {"timeline", "filename", "t", "--timeline-filename t"},
                                {"timeline", "mark_cycles", "on", "--timeline-mark-cycles"},
                                {"logging", "level", "INFO", "--log-level INFO"},
                                {"logging", "with_timestamp", "false", "--log-without-timestamp"},
                                {"stall_check", "enabled", "false", "--no-stall-check"},
                                {"library_options", "thread_affinity", "1", "--thread-affinity 1"}};
  Rng rng(5);
  for (int trial = 0; trial < 100; ++trial) {
    const std::string end = rng.one_of({"\n", "\r\n", " # why\n\n"});
    std::string text = rng.one_of({"", "---\n", "\xEF\xBB\xBF"});
    std::string flags;
    const Case* last = nullptr;
    for (const Case& one : cases) {
      if (rng.from(0, 1) == 0) continue;
      if (last == nullptr || last->section != one.section) text += one.section + ":" + end;
      text += fmt::format("  {}: {}{}", one.key, one.value, end);
      flags += one.flag + " ";
      last = &one;
    }
    CHECK(config_variables(text) == options_from(flags).variables);
    if (last == nullptr) continue;
    const int dropped = rng.from(0, static_cast<int>(last->key.size()) - 1);
    text.erase(text.rfind("  " + last->key) + 2 + dropped, 1);
    const std::string hint = fmt::format("did you mean {}.{}?", last->section, last->key);
    CHECK_REFUSED(config_variables(text), hint.c_str());
  }
}

TEST_CASE("words are quoted and split as a shell does it") {
  Rng rng(6);
  Words words;
  for (int count = 0; count < 500; ++count) {
    words.push_back(
        rng.concatenation({"a", " ", "'", "\"", "\\", "$", "*", "\n", "#", "~", "\xFF"}, 6));
  }
  const auto by_the_shell = [](const std::string& text) {
    const std::string output = capture({"/bin/sh", "-c", "printf '%s\\0' " + text}, {}).output;
    const std::vector<std::string_view> pieces = split(output, '\0');
    return Words(pieces.begin(), pieces.end() - 1);
  };
  CHECK(by_the_shell(join_shell_words(words)) == words);
  CHECK(split_shell_words(join_shell_words(words)) == words);
  std::string text = "a";
  for (int count = 0; count < 2000; ++count) {
    text += rng.one_of({"a", " ", "\t", "''", R"(\ )", R"(\\)", R"('" \')", R"("\" \a\$'")"});
  }
  CHECK(split_shell_words(text) == by_the_shell(text));
}

}  // namespace roundel::launcher
