#include "ops/net/socket_transport.hpp"

#include <fmt/format.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstring>
#include <deque>

#include "ops/net/polled_transfer.hpp"
#include "roundel/types.hpp"

namespace roundel::net {
namespace {

/// What precedes each message on a connection.
struct FrameHeader {
  std::int64_t tag = 0;  // negative for the out-of-band queues
  std::uint64_t size = 0;
};

std::int64_t tag_of(OobQueue queue) { return -1 - static_cast<std::int64_t>(queue); }

/// The slot of one receive. It is empty until its message arrives.
using Letter = std::shared_ptr<std::optional<std::string>>;

/// Matches the messages of one tag from one peer with their receives, both in order.
class Mailbox {
 public:
  void deliver(std::string text) {
    if (awaited_.empty()) return unclaimed_.push_back(std::move(text));
    *awaited_.front() = std::move(text);
    awaited_.pop_front();
  }

  Letter claim() {
    auto letter = std::make_shared<Letter::element_type>(take());
    if (!*letter) awaited_.push_back(letter);
    return letter;
  }

  std::optional<std::string> take() {
    if (unclaimed_.empty()) return std::nullopt;
    std::string text = std::move(unclaimed_.front());
    unclaimed_.pop_front();
    return text;
  }

  [[nodiscard]] std::optional<std::size_t> next_size() const {
    return unclaimed_.empty() ? std::nullopt : std::optional(unclaimed_.front().size());
  }

 private:
  std::deque<std::string> unclaimed_;
  std::deque<Letter> awaited_;
};

/// The connection to one peer, with what is yet to be written to it and what has been read.
class Link {
 public:
  explicit Link(std::shared_ptr<const Socket> socket) : socket_(std::move(socket)) {}

  /// Queues a message. It has left once sent() has reached the number that this returns.
  std::uint64_t post(std::int64_t tag, std::string_view text) {
    const FrameHeader header{tag, text.size()};
    outgoing_.emplace_back(reinterpret_cast<const char*>(&header), sizeof header).append(text);
    write();
    return sent_ + outgoing_.size();
  }
  [[nodiscard]] std::uint64_t sent() const { return sent_; }
  Mailbox& mailbox(std::int64_t tag) { return mailboxes_[tag]; }

  /// Whether the peer has exited, and all that it had sent has been read.
  [[nodiscard]] bool has_ended() const { return socket_ == nullptr; }
  [[nodiscard]] pollfd interest() const {
    const int events = outgoing_.empty() ? POLLIN : POLLIN | POLLOUT;
    return {has_ended() ? -1 : socket_->get(), static_cast<short>(events), 0};
  }

  void write() {
    while (!has_ended() && !outgoing_.empty()) {
      const std::string_view left = std::string_view(outgoing_.front()).substr(written_);
      const ssize_t size = send(socket_->get(), left.data(), left.size(), MSG_NOSIGNAL);
      if (size < 0) return;  // if the peer has gone, read() finds that out
      written_ += static_cast<std::size_t>(size);
      if (written_ < outgoing_.front().size()) return;
      written_ = 0;
      outgoing_.pop_front();
      ++sent_;
    }
  }

  void read() {
    while (fill(incoming_)) {
      filled_ = 0;
      if (header_) {
        mailbox(header_->tag).deliver(std::exchange(incoming_, std::string(sizeof *header_, '\0')));
        header_.reset();
      } else {
        std::memcpy(&header_.emplace(), incoming_.data(), incoming_.size());
        incoming_.resize(header_->size);
      }
    }
  }

 private:
  /// Reads the rest of `text` as far as it has arrived, and returns whether it is whole.
  bool fill(std::string& text) {
    while (filled_ < text.size()) {
      const ssize_t size = recv(socket_->get(), &text[filled_], text.size() - filled_, 0);
      if (size == 0 || (size < 0 && errno != EAGAIN)) socket_.reset();
      if (size <= 0) return false;
      filled_ += static_cast<std::size_t>(size);
    }
    return true;
  }

  std::shared_ptr<const Socket> socket_;
  std::deque<std::string> outgoing_;
  std::size_t written_ = 0;  // of the first of those
  std::uint64_t sent_ = 0;
  std::optional<FrameHeader> header_;  // while a message is being read, and not a header
  std::string incoming_ = std::string(sizeof(FrameHeader), '\0');
  std::size_t filled_ = 0;
  std::map<std::int64_t, Mailbox> mailboxes_;
};

/// A Transport over Unix sockets. As in MPI, a call whose own message has not arrived makes
/// progress on all the other connections too.
class SocketTransport final : public Transport {
 public:
  explicit SocketTransport(const Connections& connections)
      : rank_(static_cast<int>(std::ranges::find(connections, nullptr) - connections.begin())),
        hosts_(connections.size(), 0),
        links_(connections.begin(), connections.end()) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] const std::vector<int>& hosts() const override { return hosts_; }
  [[nodiscard]] std::string_view name() const override { return "Unix sockets"; }

  std::unique_ptr<Transfer> send(int to, int tag, std::span<const std::byte> data) override {
    const std::uint64_t number =
        link(to).post(tag, {reinterpret_cast<const char*>(data.data()), data.size()});
    return std::make_unique<PolledTransfer>(
        [this, to, number] { return test(to, [&] { return link(to).sent() >= number; }); });
  }

  std::unique_ptr<Transfer> receive(int from, int tag, std::span<std::byte> data) override {
    return std::make_unique<PolledTransfer>(
        [this, from, data, letter = link(from).mailbox(tag).claim()] {
          if (!test(from, [&] { return letter->has_value(); })) return false;
          const std::string text = std::exchange(*letter, {}).value_or("");
          if (text.size() != data.size()) {
            throw CollectiveError(fmt::format("rank {} sent {} bytes where {} were expected", from,
                                              text.size(), data.size()));
          }
          std::ranges::copy(std::as_bytes(std::span(text)), data.begin());
          return true;
        });
  }

  std::optional<std::size_t> probe(int from, int tag) override {
    const Mailbox& mailbox = link(from).mailbox(tag);
    test(from, [&] { return mailbox.next_size().has_value(); });
    return mailbox.next_size();
  }

  void send_oob(OobQueue queue, int to, std::string text) override {
    if (!link(to).has_ended()) link(to).post(tag_of(queue), text);
  }

  std::optional<OobMessage> receive_oob(OobQueue queue) override {
    progress();
    for (int peer = 0; peer < std::ssize(links_); ++peer) {
      if (std::optional<std::string> text = link(peer).mailbox(tag_of(queue)).take()) {
        return OobMessage{peer, std::move(*text)};
      }
    }
    return std::nullopt;
  }

  void abandon() override {}

 private:
  Link& link(int rank) { return links_[static_cast<std::size_t>(rank)]; }

  void progress() {
    if (links_.size() == 1) return;
    watched_.resize(links_.size());
    std::ranges::transform(links_, watched_.begin(), &Link::interest);
    if (poll(watched_.data(), watched_.size(), 0) <= 0) return;
    for (std::size_t peer = 0; peer < links_.size(); ++peer) {
      if (watched_[peer].revents == 0) continue;
      links_[peer].write();
      links_[peer].read();
    }
  }

  /// Whether something that depends on `peer` has happened. Throws if it no longer can.
  bool test(int peer, const std::function<bool()>& has_happened) {
    if (has_happened()) return true;
    progress();
    if (has_happened()) return true;
    if (!link(peer).has_ended()) return false;
    throw CollectiveError(fmt::format(
        "rank {} died or failed; look for its own error, or for an out-of-memory kill", peer));
  }

  int rank_;
  std::vector<int> hosts_;
  std::vector<Link> links_;
  std::vector<pollfd> watched_;
};

}  // namespace

std::unique_ptr<Transport> make_socket_transport(const Connections& connections) {
  return std::make_unique<SocketTransport>(connections);
}

}  // namespace roundel::net
