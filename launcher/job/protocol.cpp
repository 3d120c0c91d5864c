#include "launcher/job/protocol.hpp"

#include <arpa/inet.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/random.h>

#include <array>
#include <cstdint>
#include <utility>

#include "common/text.hpp"
#include "runtime/base/wire.hpp"

namespace roundel::launcher {
namespace {

constexpr std::size_t kHeaderSize = 1 + sizeof(std::uint32_t);

// Each message lists its fields once, for both of these.

struct Encoder {
  void operator()(const auto&... fields) { (put(fields), ...); }

  void put(int number) { wire::put_number(bytes, static_cast<unsigned>(number)); }
  void put(const std::string& text) { wire::put_text(bytes, text); }
  void put(const Environment::value_type& pair) { (*this)(pair.first, pair.second); }
  template <typename List, typename = typename List::iterator>
  void put(const List& list) {
    wire::put_number(bytes, list.size());
    for (const auto& item : list) put(item);
  }

  std::string bytes;
};

struct Decoder {
  void operator()(auto&... fields) { (take(fields), ...); }

  void take(int& number) { number = reader.number<int>(); }
  void take(bool& flag) { flag = reader.number() != 0; }
  void take(std::string& text) { text = reader.text(); }
  void take(Environment& variables) {
    for (auto left = reader.number(); left > 0; --left) take(variables[std::string(reader.text())]);
  }
  template <typename Item>
  void take(std::vector<Item>& list) {
    for (auto left = reader.number(); left > 0; --left) take(list.emplace_back());
  }

  wire::Reader reader;
};

template <typename Body, typename Of>
concept Is = std::is_same_v<std::remove_const_t<Body>, Of>;

void list_fields(Is<Hello> auto& hello, auto& coder) {
  coder(hello.version, hello.rank, hello.size, hello.host, hello.free_port, hello.hardware.gpus,
        hello.hardware.numa_nodes, hello.hardware.cores, hello.lacks_shared_folder);
}

void list_fields(Is<Start> auto& start, auto& coder) {
  coder(start.command, start.folder, start.variables, start.unset, start.gpus, start.shares_cores,
        start.allotted_cpus, start.grace_seconds, start.columns, start.rows,
        start.errors_go_to_terminal);
}

void list_fields(Is<RankExit> auto& report, auto& coder) {
  coder(report.exit.code, report.exit.signal, report.was_interrupted);
}

std::string encoded(const auto& body) {
  Encoder encoder;
  list_fields(body, encoder);
  return encoder.bytes;
}

template <typename Body>
Body decoded(std::string_view bytes) {
  Body body;
  Decoder decoder{wire::Reader(bytes)};
  list_fields(body, decoder);
  return body;
}

}  // namespace

std::string random_token() {
  std::array<std::uint64_t, 2> bits{};
  checked(static_cast<int>(getrandom(bits.data(), sizeof bits, 0)), "getrandom");
  return fmt::format("{:016x}{:016x}", bits[0], bits[1]);
}

std::string ConnectInfo::text() const {
  return fmt::format("{}/{}/{}/{}", greeting, secret, port, fmt::join(addresses, "/"));
}

std::optional<ConnectInfo> ConnectInfo::parse(std::string_view text) {
  const std::vector<std::string_view> parts = split(text, '/');
  if (parts.size() < 4) return {};
  return ConnectInfo{std::string(parts[0]), std::string(parts[1]),
                     whole_number(parts[2]).value_or(0), Words(parts.begin() + 3, parts.end())};
}

std::string Hello::encode() const { return encoded(*this); }
Hello Hello::decode(std::string_view body) { return decoded<Hello>(body); }

std::string Start::encode() const { return encoded(*this); }
Start Start::decode(std::string_view body) { return decoded<Start>(body); }

std::string RankExit::encode() const { return encoded(*this); }
RankExit RankExit::decode(std::string_view body) { return decoded<RankExit>(body); }

void Connection::send(MessageKind kind, std::string_view body) const {
  if (!is_open()) return;
  std::string bytes(1, static_cast<char>(kind));
  wire::put_raw(bytes, htonl(static_cast<std::uint32_t>(body.size())));
  write_all(socket_.get(), bytes.append(body));
}

void Connection::end_sending() const { shutdown(socket_.get(), SHUT_WR); }

void Connection::read() {
  received_.erase(0, std::exchange(taken_, 0));
  std::array<char, 65536> block;
  const ssize_t size = recv(socket_.get(), block.data(), block.size(), 0);
  if (size > 0) {
    received_.append(block.data(), static_cast<std::size_t>(size));
  } else if (size == 0 || (errno != EAGAIN && errno != EINTR)) {
    has_ended_ = true;
  }
}

std::optional<Message> Connection::next(std::size_t most_bytes) {
  const std::string_view rest = std::string_view(received_).substr(taken_);
  if (rest.size() < kHeaderSize) return {};
  const std::size_t size = ntohl(wire::Reader(rest.substr(1)).raw<std::uint32_t>());
  if (size > most_bytes) has_ended_ = true;
  if (size > most_bytes || rest.size() < kHeaderSize + size) return {};
  taken_ += kHeaderSize + size;
  return Message{static_cast<MessageKind>(rest[0]), std::string(rest.substr(kHeaderSize, size))};
}

}  // namespace roundel::launcher
