#include "launcher/job/protocol.hpp"

#include <arpa/inet.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/random.h>

#include <array>
#include <cstdint>
#include <cstring>
#include <nlohmann/json.hpp>
#include <utility>

#include "common/text.hpp"
#include "launcher/errors.hpp"

namespace roundel::launcher {
namespace {

constexpr std::size_t kHeaderSize = 1 + sizeof(std::uint32_t);

// The bodies of kHello, kStart and kExit are MessagePack maps. CBOR would not do: its strings can
// nest, and nlohmann-json recurses into them with no callback at which to stop.
using Packed = nlohmann::json;

/// Checks a body before it is parsed. The parser recurses for each level of nesting, and makes a
/// 16-byte value of a single byte, so both the depth and the number of values are limited.
class BodyLimits final : public Packed::json_sax_t {
 public:
  bool start_object(std::size_t /*size*/) override { return enter(); }
  bool start_array(std::size_t /*size*/) override { return enter(); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }

  bool key(string_t& /*name*/) override { return count(); }
  bool boolean(bool /*value*/) override { return count(); }
  bool number_integer(number_integer_t /*value*/) override { return count(); }
  bool number_unsigned(number_unsigned_t /*value*/) override { return count(); }
  bool binary(binary_t& /*value*/) override { return count(); }

  // No message has these.
  bool null() override { return false; }
  bool string(string_t& /*value*/) override { return false; }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return false; }
  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const Packed::exception& /*error*/) override {
    return false;
  }

 private:
  static constexpr int kMostDepth = 3;         // the body, its variables, and a name with its value
  static constexpr int kMostValues = 1 << 20;  // more arguments than Linux lets a command have

  bool count() { return ++values_ <= kMostValues; }
  bool enter() { return ++depth_ <= kMostDepth && count(); }
  bool leave() { return depth_-- > 0; }

  int depth_ = 0;
  int values_ = 0;
};

/// Arguments, variables and paths are arbitrary bytes, but a MessagePack string must be UTF-8. So
/// all text travels as binary.
Packed pack(const std::string& text) {
  return Packed::binary(std::vector<std::uint8_t>(text.begin(), text.end()));
}

Packed pack(const Words& words) {
  Packed list = Packed::array();
  for (const std::string& word : words) list.push_back(pack(word));
  return list;
}

Packed pack(const Environment& variables) {
  Packed list = Packed::array();
  for (const auto& [name, value] : variables) list.push_back(pack(Words{name, value}));
  return list;
}

std::string unpack_text(const Packed& packed) {
  return {packed.get_binary().begin(), packed.get_binary().end()};
}

Words unpack_words(const Packed& list) {
  Words words;
  for (const Packed& word : list) words.push_back(unpack_text(word));
  return words;
}

Environment unpack_variables(const Packed& list) {
  Environment variables;
  for (const Packed& pair : list) variables[unpack_text(pair.at(0))] = unpack_text(pair.at(1));
  return variables;
}

std::string encode_body(const Packed& fields) {
  std::string body;
  Packed::to_msgpack(fields, body);
  return body;
}

/// Parses `body`, and returns what `read` makes of its fields.
auto decode_body(std::string_view body, auto read) {
  try {
    if (BodyLimits limits; Packed::sax_parse(body, &limits, Packed::input_format_t::msgpack)) {
      return read(Packed::from_msgpack(body));
    }
  } catch (const Packed::exception&) {
    // A field is missing, or has the wrong type.
  }
  throw LaunchError(
      "a control message is malformed; check that every host has the same build of Roundel");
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

std::string Hello::encode() const {
  return encode_body({{"version", pack(version)},
                      {"rank", rank},
                      {"size", size},
                      {"host", pack(host)},
                      {"free_port", free_port},
                      {"gpus", hardware.gpus},
                      {"numa_nodes", hardware.numa_nodes},
                      {"cores", hardware.cores},
                      {"lacks_shared_folder", lacks_shared_folder}});
}

Hello Hello::decode(std::string_view body) {
  return decode_body(body, [](const Packed& fields) {
    return Hello{.version = unpack_text(fields.at("version")),
                 .rank = fields.at("rank"),
                 .size = fields.at("size"),
                 .host = unpack_text(fields.at("host")),
                 .free_port = fields.at("free_port"),
                 .hardware = {fields.at("gpus"), fields.at("numa_nodes"), fields.at("cores")},
                 .lacks_shared_folder = fields.at("lacks_shared_folder")};
  });
}

std::string Start::encode() const {
  return encode_body({{"command", pack(command)},
                      {"folder", pack(folder)},
                      {"variables", pack(variables)},
                      {"unset", pack(unset)},
                      {"gpus", gpus},
                      {"shares_cores", shares_cores},
                      {"allotted_cpus", allotted_cpus},
                      {"grace_seconds", grace_seconds},
                      {"columns", columns},
                      {"rows", rows},
                      {"errors_go_to_terminal", errors_go_to_terminal},
                      {"preload", pack(preload)},
                      {"rendezvous", pack(rendezvous)}});
}

Start Start::decode(std::string_view body) {
  return decode_body(body, [](const Packed& fields) {
    return Start{.command = unpack_words(fields.at("command")),
                 .folder = unpack_text(fields.at("folder")),
                 .variables = unpack_variables(fields.at("variables")),
                 .unset = unpack_words(fields.at("unset")),
                 .gpus = fields.at("gpus").get<std::vector<int>>(),
                 .shares_cores = fields.at("shares_cores"),
                 .allotted_cpus = fields.at("allotted_cpus"),
                 .grace_seconds = fields.at("grace_seconds"),
                 .columns = fields.at("columns"),
                 .rows = fields.at("rows"),
                 .errors_go_to_terminal = fields.at("errors_go_to_terminal"),
                 .preload = unpack_text(fields.at("preload")),
                 .rendezvous = unpack_text(fields.at("rendezvous"))};
  });
}

std::string RankExit::encode() const {
  return encode_body(
      {{"code", exit.code}, {"signal", exit.signal}, {"was_interrupted", was_interrupted}});
}

RankExit RankExit::decode(std::string_view body) {
  return decode_body(body, [](const Packed& fields) {
    return RankExit{.exit = {fields.at("code"), fields.at("signal")},
                    .was_interrupted = fields.at("was_interrupted")};
  });
}

std::string framed(MessageKind kind, std::string_view body) {
  const std::uint32_t size = htonl(static_cast<std::uint32_t>(body.size()));
  std::string bytes(kHeaderSize, static_cast<char>(kind));
  std::memcpy(&bytes[1], &size, sizeof size);
  bytes += body;
  return bytes;
}

void Connection::send(MessageKind kind, std::string_view body) const {
  if (is_open()) write_all(socket_.get(), framed(kind, body));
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
  std::uint32_t size = 0;
  std::memcpy(&size, &rest[1], sizeof size);
  size = ntohl(size);
  if (size > most_bytes) has_ended_ = true;
  if (size > most_bytes || rest.size() < kHeaderSize + size) return {};
  taken_ += kHeaderSize + size;
  return Message{static_cast<MessageKind>(rest[0]), std::string(rest.substr(kHeaderSize, size))};
}

}  // namespace roundel::launcher
