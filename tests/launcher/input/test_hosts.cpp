// Tests of host names, ranges and host files.
#include <fmt/format.h>

#include "launcher/input/hosts.hpp"
#include "tests/launcher/support.hpp"

namespace roundel::launcher {
namespace {

Hosts hosts_in(std::string_view text) { return parse_host_file(text, "hosts"); }

}  // namespace

TEST_CASE("ranges of hosts are read as Slurm documents them") {
  CHECK(expand_host_range("n[08-10,12]") == Words{"n08", "n09", "n10", "n12"});
  CHECK(expand_host_range("r[0-1]b[1-2].x") == Words{"r0b1.x", "r0b2.x", "r1b1.x", "r1b2.x"});
  CHECK(expand_host_range("n[9-11]") == Words{"n9", "n10", "n11"});
  CHECK(hosts_in("n[08-10,12],r[0-1]b[1-2]").size() == 8);
  for (const char* bad : {"n[3-1]", "n[]", "n[1-]", "n[a]", "n[1-2-3]", "n[1,,2]", "n[[1]]"}) {
    CHECK_REFUSED(expand_host_range(bad), "in brackets");
  }
  CHECK_REFUSED(expand_host_range("n[1-2"), "not closed");
  CHECK_REFUSED(expand_host_range("n1]"), "not a host name");
}

TEST_CASE("any range expands to the names that it was made from") {
  Rng rng(1);
  for (int trial = 0; trial < 300; ++trial) {
    std::string pattern = "n";
    Words names{"n"};
    for (int brackets = rng.from(0, 3); brackets > 0; --brackets) {
      Words numbers;
      const int width = rng.from(1, 4);
      for (int runs = rng.from(1, 3), number = rng.from(0, 9); runs > 0; --runs, number += 95) {
        const auto padded = [width](int value) {
          std::string digits = std::to_string(value);
          while (std::ssize(digits) < width) digits.insert(0, "0");
          return digits;
        };
        pattern += (numbers.empty() ? "[" : ",") + padded(number);
        numbers.push_back(padded(number));
        const int more = rng.from(0, 3);
        for (int added = 0; added < more; ++added) numbers.push_back(padded(++number));
        if (more > 0) pattern += "-" + numbers.back();
      }
      pattern += "]x";
      Words longer;
      for (const std::string& name : names) {
        for (const std::string& number : numbers) longer.push_back(name + number + "x");
      }
      names = longer;
    }
    CAPTURE(pattern);
    CHECK(expand_host_range(pattern) == names);
  }
}

TEST_CASE("a million hosts is the limit, however it is passed") {
  CHECK(expand_host_range("n[1-1000]x[1-10]", 10'000).size() == 10'000);
  CHECK_REFUSED(expand_host_range("n[1-1000]x[0-10]", 10'999), "limit of 1000000 hosts");
  for (const char* huge : {"n[0-1000000]", "n[1-2000000000]", "n[1-99999999999999999999]",
                           "n[1-65536][1-65536][1-65536][1-65536]", "a\nn[1-1000000]"}) {
    CHECK_REFUSED(hosts_in(huge), "1000000 hosts");
  }
}

TEST_CASE("an IPv6 address is refused as that, however it is written") {
  for (const char* entry :
       {"::1", "2001:db8::7", "2001:DB8::7:4", "[2001:db8::7]", "[::1]:4", "fe80::1%eth0",
        "fd00::2 slots=4", "::ffff:10.0.0.7", "2001:db8:0:0:0:0:0:7:4", "a:2, beef::1"}) {
    CAPTURE(entry);
    CHECK_REFUSED(parse_host_flag(entry), "is an IPv6 address");
    CHECK_REFUSED(hosts_in(fmt::format("a\n{}", entry)), "is an IPv6 address");
  }
  CHECK_REFUSED(check_host_name("fd00::2"), "is an IPv6 address");
  CHECK(parse_host_flag("beef:4,10.0.0.7:2") == Hosts{{"beef", 4}, {"10.0.0.7", 2}});
}

TEST_CASE("host files are read as people write them") {
  CHECK(hosts_in("a\nb") == Hosts{{"a", {}}, {"b", {}}});
  CHECK(hosts_in("a:4\nb") == Hosts{{"a", 4}, {"b", {}}});
  CHECK(hosts_in("a\nb\na\n") == Hosts{{"a", 2}, {"b", 1}});
  CHECK(hosts_in("a:2\nA slots=3") == Hosts{{"a", 5}});
  CHECK(hosts_in("a slots = 2 max_slots=8\nb max-slots=3") == Hosts{{"a", 2}, {"b", 3}});
  CHECK(hosts_in("n[1-2]:4\r10.0.0.7") == Hosts{{"n1", 4}, {"n2", 4}, {"10.0.0.7", {}}});
  CHECK(parse_host_file("a:2\nb\na:2\nb", "", Repeats::kAreIgnored) == Hosts{{"a", 2}, {"b", {}}});
  CHECK(parse_host_flag("a:1, n[1,3]:2") == Hosts{{"a", 1}, {"n1", 2}, {"n3", 2}});
}

TEST_CASE("any mix of the spellings gives the same hosts") {
  Rng rng(2);
  for (int trial = 0; trial < 500; ++trial) {
    const std::string end = rng.one_of({"\n", "\r\n"});
    std::string text = rng.one_of({"", "\xEF\xBB\xBF"});
    const auto blanks = [&rng] { return rng.concatenation({" ", "\t"}, 2); };
    const auto add_line = [&](const std::string& line) {
      text += rng.concatenation({end, " \t" + end, "# b:2, caf\xC3\xA9" + end}, 2);
      text.append(blanks()).append(line).append(blanks());
      text += rng.one_of({"", "# slots=9"}) + end;
    };
    Hosts expected;
    for (int left = rng.from(1, 5); left > 0; --left) {
      const std::string name = rng.one_of({"n", "gpu-", "a_b.c", "10.0.0."}) + std::to_string(left);
      const int slots = rng.from(2, 5);
      expected.push_back({name, slots});
      switch (rng.from(0, 2)) {
        case 0: add_line(fmt::format("{}:{}", name, slots)); break;
        case 1: add_line(fmt::format("{}{}\tslots={}", name, blanks(), slots)); break;
        default:
          for (int slot = 0; slot < slots; ++slot) add_line(name);
      }
    }
    if (rng.from(0, 1) == 0) text.resize(text.size() - end.size());
    CAPTURE(text);
    CHECK(hosts_in(text) == expected);
  }
}

TEST_CASE("anything else in a host file cites the line") {
  for (const char* line : {"b 4",
                           "b:",
                           "b:0",
                           "b:-1",
                           "b:2.5",
                           "b:4:1",
                           "b slots=x",
                           "b slots=1 slots=2",
                           "b cpus=2",
                           "b:2 slots=2",
                           "b,",
                           ":4",
                           "b:4097",
                           "b,c slots=2",
                           "-oProxyCommand=x",
                           "b;reboot",
                           "$(id)",
                           "`id`",
                           "me@b",
                           "b/c",
                           "b\xC2\xA0slots=2"}) {
    CAPTURE(line);
    CHECK_REFUSED(hosts_in(std::string("a\r\n\r\n") + line), "hosts:3: ");
  }
  CHECK_REFUSED(hosts_in(std::string("\xFF\xFEn\0", 4)), "UTF-16");
  CHECK_REFUSED(hosts_in("# none\n"), "hosts names no host");
  CHECK_REFUSED(hosts_in("\x1b[2J"), "'\\x1b[2J'");
  CHECK_REFUSED(parse_host_flag("a\nb"), "-H: ");
}

TEST_CASE("no text yields a name that could be an option or shell syntax") {
  Rng rng(3);
  int accepted = 0;
  for (int trial = 0; trial < 20'000; ++trial) {
    const std::string text =
        rng.concatenation({"n", "n", "1", "2", "-", ".", "[1-2]", "[", "]", ",", ":", " ", "\n",
                           "#", "$", ";", "'", "slots=", std::string(1, '\0')},
                          7);
    try {
      for (const Host& host : hosts_in(text)) {
        ++accepted;
        CAPTURE(text);
        REQUIRE(host.name.find_first_not_of("n12-.") == std::string::npos);
        REQUIRE(host.name.find_first_of("n12") == 0);
      }
    } catch (const BadInput& error) {
      REQUIRE(std::string_view(error.what()).starts_with("hosts"));
    }
  }
  CHECK(accepted > 1000);
}

}  // namespace roundel::launcher
