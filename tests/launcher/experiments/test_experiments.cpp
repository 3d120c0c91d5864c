// Tests of the parts of `roundel sweep` and `roundel scale`: trials, metrics, workers and tables.
#include "launcher/experiments/logs.hpp"
#include "launcher/experiments/metrics.hpp"
#include "launcher/experiments/results.hpp"
#include "launcher/experiments/scale.hpp"
#include "launcher/experiments/sweep.hpp"
#include "launcher/experiments/worker.hpp"
#include "launcher/input/trial_file.hpp"
#include "tests/launcher/support.hpp"

namespace roundel::launcher {
namespace {

using Lines = std::vector<Words>;

Options sweep_from(std::string_view line) {
  return parse_options("sweep", split_shell_words(line));
}

Lines lines_in(std::string_view text) { return parse_trial_file(text, "trials"); }

}  // namespace

TEST_CASE("a trial file reads the same whatever its line ends, comments and spacing") {
  Rng rng(9);
  const Words pieces{"--lr", "0.1", "a b", "#", "it's", "\"", "\\", "é", "$HOME", "|", "="};
  for (int trial = 0; trial < 300; ++trial) {
    const std::string end = rng.one_of({"\n", "\r\n", "\r"});
    Lines lines(rng.from(1, 4));
    std::string text = rng.one_of({"", "\xEF\xBB\xBF"});
    for (Words& line : lines) {
      text += rng.concatenation({end, "  " + end, "# don't \\" + end}, 2);
      for (int left = rng.from(1, 4); left > 0; --left) {
        text += rng.one_of({" ", "\t", " \\" + end + " "});
        text += join_shell_words({&line.emplace_back(rng.concatenation(pieces, 3)), 1});
      }
      text += rng.one_of({"", " ", " # it's \"best"}) + end;
    }
    CAPTURE(text);
    CHECK(lines_in(text) == lines);
  }
  CHECK(lines_in("--colour a#b") == Lines{{"--colour", "a#b"}});
  // Unlike in a shell, a space that nobody can see does not undo a backslash.
  CHECK(lines_in("a \\ \nb") == Lines{Words{"a", "b"}});
}

TEST_CASE("a bad line of a trial file is cited") {
  CHECK_REFUSED(lines_in("a\r\n\r\n--name \"b\r\nc"), "trials:3: '--name \"b' has a quote");
  CHECK_REFUSED(lines_in("a\n\u2013lr 1"), "trials:2: '\\xe2\\x80\\x93lr' has a typographic dash");
  CHECK_REFUSED(lines_in("--name=\u201Ca\u201D"), "typographic quote");
  CHECK_REFUSED(lines_in("--lr\u00A01"), "no-break space");
  CHECK_REFUSED(lines_in("--lr 1 > log"), "'>' is shell syntax");
  CHECK_REFUSED(lines_in("--lr 1|tee"), "'|tee' is shell syntax");
  CHECK_REFUSED(lines_in("caf\xE9"), "trials:1: 'caf\\xe9' is not UTF-8");
  CHECK_REFUSED(lines_in(std::string("a\0b\0", 4)), "UTF-16");
  CHECK_REFUSED(lines_in("# nothing\n"), "lists no trial");
}

TEST_CASE("a backslash or a # that may be part of a value is cited, and not dropped") {
  for (const char* line : {R"(--out runs\new\train)", R"(--out C:\2024)", R"(--in ..\..)",
                           R"(--out runs\{trial})", R"(--in data\*.png)", R"(--out runs\ --lr 1)",
                           "--out runs\\\n--out other", "--out runs\\"}) {
    CAPTURE(line);
    CHECK_REFUSED(lines_in(std::string("a\n") + line), "trials:2: ");
    CHECK_REFUSED(lines_in(line), "would lose a backslash");
  }
  CHECK_REFUSED(lines_in("a\n--color #fff --lr 1"), "trials:2: '#fff' may be a value or a comment");
  CHECK_REFUSED(lines_in("--separator #"), "'#' may be a value or a comment");
  CHECK_REFUSED(lines_in("--color \\\n  #fff"), "trials:1: ");
  CHECK_REFUSED(lines_in("--a 1 \\\n# --b 2 \\\n--c 3"),
                "trials:1: a comment follows a line that ends in a backslash");

  // The expected words are those that bash gives.
  CHECK(lines_in(R"('runs\new' "runs\new" runs\\new '#fff' \#fff wide\ net it\'s \$5 ## why)") ==
        Lines{{R"(runs\new)", R"(runs\new)", R"(runs\new)", "#fff", "#fff", "wide net", "it's",
               "$5"}});
  CHECK(lines_in("#--lr 1\n  #off\n--lr 2 # runs\\new #1") == Lines{Words{"--lr", "2"}});
}

TEST_CASE("quotes that may be part of a value are cited, and not dropped") {
  for (const char* line : {R"(--cfg {"a":1})", R"(--cfg { "a" : 1 })", R"(--cfg "{"a":1}")",
                           R"(--cfg "{""a"":1}")", "--names ['a','b']", "--names 'a','b'",
                           "--opt dict(name='a')", "--a it's --b it's", R"(--h 5" --w 6")"}) {
    CAPTURE(line);
    CHECK_REFUSED(lines_in(std::string("a\n") + line), "trials:2: ");
    CHECK_REFUSED(lines_in(line), "would lose quotes");
  }
  // The expected words are those that bash gives.
  CHECK(
      lines_in(
          R"(--name='wide net' '{"a":1}' "['a','b']" "{\"a\":1}" [1,2] '' a/"b c"/d 'it'"'"'s')") ==
      Lines{{"--name=wide net", R"({"a":1})", "['a','b']", R"({"a":1})", "[1,2]", "", "a/b c/d",
             "it's"}});
}

TEST_CASE("a backslash before punctuation, or in a network path, is cited") {
  for (const char* line : {R"x(runs\(old))x", R"(runs\[1])", R"(C:\$Recycle)", R"("C:\$Recycle")",
                           R"(runs\#2)", R"(runs\!old)", R"x(\(a\))x", R"("\\srv\share")",
                           R"(--in=\\srv)", R"(--in "C:\a\" --out "C:\b\")"}) {
    CAPTURE(line);
    CHECK_REFUSED(lines_in(line), "would lose a backslash");
  }
  CHECK(
      lines_in(R"x('runs\(old)' "runs\(old)" '\\srv\share' "costs \$5" --color=\#fff)x") ==
      Lines{{R"x(runs\(old))x", R"x(runs\(old))x", R"(\\srv\share)", "costs $5", "--color=#fff"}});
}

TEST_CASE("a lone # is cited if arguments may follow it") {
  for (const char* line : {"--sep # --lr 0.1", "--sep # in.csv -v", "--sep # lr=0.1",
                           "--seps , # --lr 0.1", "--prefix ## --lr 0.1", "--sep # \\\n--lr 0.1"}) {
    CAPTURE(line);
    CHECK_REFUSED(lines_in(line), "may be arguments or a comment");
  }
  CHECK(lines_in("--sep '#' --lr 0.1 # why\n--amp # is faster\n--lr=1 # lr=2 and --amp diverge") ==
        Lines{{"--sep", "#", "--lr", "0.1"}, {"--amp"}, {"--lr=1"}});
}

TEST_CASE("a grid is crossed with the lines, and its values are added or filled in") {
  const Grid grid = sweep_from("--vary lr=1,2 --vary -b=3 --vary seed=4").experiments.grid;
  const auto trials =
      list_trials({"run", "s={seed}"}, lines_in("x --a -1 2 --on --c=d e=f\n--lr 9"), grid);
  REQUIRE(trials.size() == 4);
  CHECK(join_shell_words(trials[1].command) == "run s=4 x --a -1 2 --on --c=d e=f --lr 2 -b 3");
  CHECK(as_text(trials[1].parameters) == "argument=x a=-1 2 on=true c=d e=f lr=2 b=3 seed=4");
  CHECK(as_text(trials[2].parameters) == "lr=1 b=3 seed=4");

  CHECK(sweep_from("--vary w=[1,(2,3)],:),4").experiments.grid[0].values ==
        Words{"[1,(2,3)]", ":)", "4"});
  CHECK_REFUSED(sweep_from("--vary w=[1,2"), "not closed");
  CHECK_REFUSED(sweep_from("--vary lr"), "not of the form");
  CHECK_REFUSED(sweep_from("--vary lr=1,"), "empty value");
  CHECK_REFUSED(sweep_from("--vary lr=1 --vary --lr=2"), "varied twice");
  CHECK_REFUSED(sweep_from("--stagger nan"), "not a number of seconds");
  CHECK_REFUSED(list_trials({}, {{}}, Grid(17, {"a", {"0", "1"}})), "limit of 100000");
}

TEST_CASE("metrics are found as programs print them") {
  const auto found = [](std::string_view log, const Words& names = {}) {
    return as_text(find_metrics(log, names));
  };
  CHECK(found("loss=3\n[0] val/loss: 1e-3, acc = 98.5%\ndone at time: 12:30\n") ==
        "val/loss=1e-3 acc=98.5");
  CHECK(found("{'loss': tensor(-0.5), \"f1\": nan, 'level': info}") == "loss=-0.5 f1=nan");
  CHECK(found("loss 2\rloss 1\rval_loss 7 loss curve loss2 5", {"loss"}) == "loss=1");
  CHECK(found("test accuracy: 97.2%", {"test accuracy", "absent"}) == "test accuracy=97.2");
  CHECK(found("version: 1.2.3\nepoch 3").empty());
  CHECK(found("train loss: 1, val loss: 2, best f1=3") == "train loss=1 val loss=2 f1=3");
  CHECK(found("\x1b[1;32mloss\x1b[0m=\x1b[1m2\x1b[0m ppl=1,234.5") == "loss=2 ppl=1,234.5");
  CHECK(found("a=tensor([1.5]) b=tf.Tensor(2, shape=()) c=[3, 4] d=[5,6]") == "a=1.5 b=2");
  CHECK(found("loss=9\nloss=None", {"loss"}).empty());
  CHECK(found("loss=9\nINFO train.py:88] loss=1 saved=/roundel-runs/9.pt") == "loss=1");
}

TEST_CASE("a number in quotes is a metric, as Transformers prints it, and other text is not") {
  const std::string log =
      "{'loss': '5.1', 'learning_rate': '5e-05'}\n"
      "{'eval_loss': '4.278', 'net': '3d', 'day': '2024-05-01', \"top1\": \"9.5%\", 'note': ''}\n"
      "100%|##########| 9/9 [00:01<00:00,  5.21it/s]\n";
  CHECK(as_text(find_metrics(log, {})) == "eval_loss=4.278 top1=9.5");
  CHECK(as_text(find_metrics(log, {"eval_loss", "loss", "learning_rate", "net"})) ==
        "eval_loss=4.278 loss=5.1 learning_rate=5e-05");
  for (const char* last : {"{'loss': None}", R"({"loss": "n/a"})", "loss: None", "loss = None"}) {
    CHECK(find_metrics(log + last, {"loss"}).empty());
  }
  CHECK(as_text(find_metrics(log + "loss: saved to a plot", {"loss"})) == "loss=5.1");
}

TEST_CASE("a diagnostic after the last metric does not take its place") {
  for (const std::string line :
       {"[W1229 ProcessGroupNCCL.cpp:1496] Warning: world_size=2", "I0000 compiler.h:188] Compiled",
        "a.py:12: UserWarning: num_workers=2\n  DataLoader(data, num_workers=2)",
        "[1] b.py:3: FutureWarning: no\n[1]   load(path, retries=2)", "roundel: ranks: 2",
        "[0] [roundel rank 0] info: threads=2"}) {
    CHECK(as_text(find_metrics("loss=1\n" + line + "\n", {})) == "loss=1");
  }
}

TEST_CASE("a start from another run's file is found wherever the output is cut") {
  const std::string output = std::string(5000, '.') +
                             "\rroundel: starting from another run's my runs/a.pt\nloss=1\n"
                             "[0] roundel: starting from another run's b.zip\r\nloss=2\n";
  for (const std::size_t size : {1, 7, 5020, 9000}) {
    StartNotices notices;
    Words paths;
    for (std::size_t at = 0; at < output.size(); at += size) {
      for (const std::string& path : notices.paths_in(output.substr(at, size)))
        paths.push_back(path);
    }
    CHECK(paths == Words{"my runs/a.pt", "b.zip"});
  }
}

TEST_CASE("a sweep's workers follow the GPUs, or else the cores") {
  const auto workers = [](std::string_view flags, int gpus, int allotted = 0) {
    return count_workers(sweep_from(flags), {"a", 1, allotted}, {gpus, 1, 16});
  };
  CHECK(workers("", 4) == 4);
  CHECK(workers("--gpus 1-3 --per-gpu 5", 4) == 15);
  CHECK(workers("-np 2", 5) == 2);
  CHECK(workers("-np 4", 0) == 4);
  CHECK(workers("", 0, 6) == 6);
  CHECK_REFUSED(workers("--per-gpu 2", 0), "a shows no GPU");
}

TEST_CASE("a trial has its worker's GPUs and threads, and no part in the allocation's tasks") {
  const Environment sweep{{"SLURM_NTASKS", "8"},
                          {"SLURM_JOB_NODELIST", "a,b"},
                          {"SLURM_JOB_ID", "7"},
                          {"CUDA_VISIBLE_DEVICES", "0"}};
  const Environment worker{
      {"LOCAL_RANK", "3"}, {"OMP_NUM_THREADS", "6"}, {kTrialRanksVariable, "2"}};
  CHECK(trial_environment(sweep, worker, {"4", "5", "6", "7", "8"}) ==
        Environment{{"CUDA_VISIBLE_DEVICES", "6,7"},
                    {"OMP_NUM_THREADS", "3"},
                    {"PYTHONUNBUFFERED", "1"},
                    {"SLURM_JOB_ID", "7"},
                    {"TERM", "dumb"}});
}

TEST_CASE("trials do not share the sweep's MASTER_PORT") {
  const Environment trial = trial_environment({{"MASTER_ADDR", "a"}, {"MASTER_PORT", "1"}}, {}, {});
  CHECK(trial.at("MASTER_ADDR") == "127.0.0.1");
  CHECK(trial.at("MASTER_PORT") != "1");
}

TEST_CASE("names stay text in a table and in CSV") {
  const Table table{{"@name", "b"}, {"-1e-3", " =cmd|x"}, {"-a", "\x1b[2J\n"}};
  CHECK(as_csv(table) == "'@name,b\r\n-1e-3,' =cmd|x\r\n'-a,\"\x1b[2J\n\"\r\n");
  CHECK(as_text(table) == "@name  b\n-1e-3   =cmd|x\n-a     \\x1b[2J\\x0a\n");
}

TEST_CASE("running out of memory is told from other failures") {
  CHECK(tells_of_no_memory("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB"));
  CHECK(tells_of_no_memory("DefaultCPUAllocator: can't allocate memory: you tried to allocate"));
  CHECK(tells_of_no_memory("XlaRuntimeError: RESOURCE_EXHAUSTED"));
  CHECK(!tells_of_no_memory("rank 1 died or failed; look for an out-of-memory kill"));
}

}  // namespace roundel::launcher
