// Messages and sums between ranks, over one TCP connection for each pair. Both ends of a pair post their messages in
// the same order, so a message is only its length and its bytes, and leaves without asking whether the peer is ready.
// The thread that waits does the work. Another is woken only for what must go on while that one computes.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "gradient_code.h"

namespace nb = nanobind;

namespace {

using Clock = std::chrono::steady_clock;
using Bytes = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Values = nb::ndarray<nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Steps = nb::ndarray<const int64_t, nb::shape<-1, 5>, nb::c_contig, nb::device::cpu>;
enum Action { kSend, kAdd, kReplace };  // as in reduction.py

constexpr size_t kHeader = sizeof(uint64_t);
// Any socket holds this much unread. A thread sleeps until it has come, or each packet would wake it.
constexpr size_t kBuffered = 32 << 10;
// Python runs its signal handlers, as for Ctrl-C, only when a waiting thread takes its lock again.
constexpr std::chrono::milliseconds kBetweenSignals(500);

template <typename T>
void add(char* to, const char* from, size_t bytes) {
  for (size_t i = 0; i < bytes / sizeof(T); ++i) reinterpret_cast<T*>(to)[i] += reinterpret_cast<const T*>(from)[i];
}

// One exchange or sum.
struct Job {
  std::vector<Bytes> arrays;  // held, like `values`, until the job has been waited for
  Values values;
  void (*add)(char*, const char*, size_t) = nullptr;
  bool packs = false;
  std::vector<bool> far;       // by peer, whether the link is slow enough to pack thoroughly
  std::vector<int64_t> turns;  // for each cell of a sum, how many of its messages are done
  size_t messages = 0;         // not yet done
  int64_t bytes_sent = 0;
  Clock::time_point posted = Clock::now();
  std::vector<double> seconds;  // by peer, until its last message had come
};

// The messages of one cell of a sum take turns, so that it is added in one order and passed on only when complete.
struct Message {
  Job* job;
  char* data;
  size_t bytes;
  int64_t cell = -1, turn = 0;
  bool adds = false;

  bool in_sum() const { return cell >= 0; }
  bool has_turn() const { return !in_sum() || job->turns[cell] == turn; }
};

// One direction of a connection, and how far its first message has come.
struct Stream {
  std::deque<Message> queue;
  uint64_t length = 0;  // of the body on the wire; 0 until known
  char* body = nullptr;
  size_t moved = 0;  // of header and body
  std::vector<char> scratch;
  bool blocked = false;  // until `poll` says otherwise

  size_t left() const { return kHeader + length - moved; }

  char* room(size_t bytes) {
    scratch.resize(std::max(scratch.size(), bytes + gradient_code::kSlack));
    return scratch.data();
  }

  void finish_message() {
    const Message& message = queue.front();
    if (message.in_sum()) ++message.job->turns[message.cell];
    --message.job->messages;
    queue.pop_front();
    length = moved = 0;
    body = nullptr;
  }
};

struct Peer {
  int socket;  // -1 for this rank itself
  Stream out, in;
  uint64_t announced = 0;  // the header that is being read
  int wakes_at = 1;        // the socket's SO_RCVLOWAT
};

class Mesh {
 public:
  // Takes over the sockets. One thread at a time may call the methods.
  Mesh(const std::vector<int>& sockets, double timeout)
      : timeout_(timeout), alarm_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    if (alarm_ < 0) throw std::runtime_error(std::string("cannot make an eventfd: ") + std::strerror(errno));
    for (int socket : sockets) peers_.push_back({socket});
  }

  ~Mesh() {
    if (helper_.joinable()) {
      {
        const std::lock_guard lock(mutex_);
        closing_ = true;
      }
      changed_.notify_all();
      eventfd_write(alarm_, 1);
      helper_.join();
    }
    for (const Peer& peer : peers_)
      if (peer.socket >= 0) close(peer.socket);
    close(alarm_);
  }

  // Send an array to each rank, and fill one from each. Empty ones make no message.
  int64_t swap(const std::vector<Bytes>& sent, const std::vector<Bytes>& received) {
    if (sent.size() != peers_.size() || received.size() != peers_.size())
      throw std::invalid_argument("an exchange needs one array for each rank, in each direction");
    for (size_t rank = 0; rank < peers_.size(); ++rank)
      if (peers_[rank].socket < 0 && sent[rank].size() != received[rank].size())
        throw std::invalid_argument("a rank must receive from itself as much as it sends to itself");
    Job& job = new_job();
    job.arrays = sent;
    job.arrays.insert(job.arrays.end(), received.begin(), received.end());
    post([&] {
      for (size_t rank = 0; rank < peers_.size(); ++rank) {
        const Message out{&job, reinterpret_cast<char*>(sent[rank].data()), sent[rank].size()};
        const Message in{&job, reinterpret_cast<char*>(received[rank].data()), received[rank].size()};
        if (peers_[rank].socket < 0) {
          std::copy_n(out.data, out.bytes, in.data);
        } else {
          enqueue(peers_[rank].out, out);
          enqueue(peers_[rank].in, in);
        }
      }
    });
    return tickets_;
  }

  // Carry out `steps`, whose rows are (action, peer, cell, start, stop).
  // Float32 is packed if `packs`, and thoroughly for the ranks that are `far`.
  int64_t sum(Values values, Steps steps, bool packs, const std::vector<bool>& far) {
    if (far.size() != peers_.size()) throw std::invalid_argument("a sum needs one group for each rank");
    const auto type = values.dtype();
    const auto adder = type == nb::dtype<float>()     ? add<float>
                       : type == nb::dtype<double>()  ? add<double>
                       : type == nb::dtype<int32_t>() ? add<uint32_t>
                       : type == nb::dtype<int64_t>() ? add<uint64_t>
                                                      : nullptr;
    if (!adder) throw std::invalid_argument("only floats and integers of 32 or 64 bits can be summed over ranks");
    int64_t cells = 0;
    for (size_t i = 0; i < steps.shape(0); ++i) {
      const size_t peer = steps(i, 1), start = steps(i, 3), stop = steps(i, 4);
      if (peer >= peers_.size() || peers_[peer].socket < 0 || steps(i, 2) < 0 || start >= stop || stop > values.size())
        throw std::invalid_argument("a step of the sum names a rank or values that do not exist");
      cells = std::max(cells, steps(i, 2) + 1);
    }
    Job& job = new_job();
    job.values = values;
    job.add = adder;
    job.packs = packs && type == nb::dtype<float>();
    job.far = far;
    job.turns.resize(cells);
    post([&] {
      std::vector<int64_t> turns(cells);
      for (size_t i = 0, size = values.itemsize(); i < steps.shape(0); ++i) {
        const int64_t action = steps(i, 0), cell = steps(i, 2), start = steps(i, 3), stop = steps(i, 4);
        Peer& peer = peers_[steps(i, 1)];
        char* data = static_cast<char*>(values.data()) + start * size;
        const Message message{&job, data, (stop - start) * size, cell, turns[cell]++, action == kAdd};
        enqueue(action == kSend ? peer.out : peer.in, message);
      }
    });
    return tickets_;
  }

  // See to it that what has been posted goes on before anybody waits for it.
  void carry_on() {
    const nb::gil_scoped_release release;
    const std::lock_guard lock(mutex_);
    if (helping_ || !error_.empty() || !needs_help()) return;
    helping_ = true;
    if (!helper_.joinable()) helper_ = std::thread([this] { help(); });
    changed_.notify_all();
  }

  // Returns the bytes that the job sent, and by rank the seconds from its posting until that rank's had come.
  // If a signal's handler raises, the job stays posted.
  std::pair<int64_t, std::vector<double>> wait(int64_t ticket) {
    Job& job = jobs_.at(ticket);
    const auto deadline = Clock::now() + std::chrono::duration_cast<Clock::duration>(timeout_);
    while (!wait_a_while(job, deadline))
      if (PyErr_CheckSignals()) throw nb::python_error();
    std::pair result(job.bytes_sent, std::move(job.seconds));
    jobs_.erase(ticket);
    return result;
  }

 private:
  // Returns whether the job is done.
  bool wait_a_while(const Job& job, Clock::time_point deadline) {
    const nb::gil_scoped_release release;
    std::unique_lock lock(mutex_);
    const auto pause = std::min(Clock::now() + kBetweenSignals, deadline);
    while (job.messages && error_.empty() && Clock::now() < pause) {
      if (helping_) {
        awaited_ = &job;
        changed_.wait_until(lock, pause);
        awaited_ = nullptr;
      } else {
        sleep(lock);
        work();
      }
    }
    if (!job.messages) return true;
    if (error_.empty() && Clock::now() >= deadline) error_ = "timed out waiting for " + blocking_ranks();
    if (!error_.empty()) throw std::runtime_error(error_);
    return false;
  }

  std::string blocking_ranks() const {
    std::string names;
    for (size_t rank = 0; rank < peers_.size(); ++rank)
      if (peers_[rank].in.blocked || peers_[rank].out.blocked)
        names += (names.empty() ? "rank " : ", rank ") + std::to_string(rank);
    return names;
  }

  Job& new_job() {
    Job& job = jobs_[++tickets_];
    job.seconds.resize(peers_.size());
    return job;
  }

  static void enqueue(Stream& stream, const Message& message) {
    if (!message.bytes) return;
    stream.queue.push_back(message);
    ++message.job->messages;
  }

  template <typename Enqueue>
  void post(Enqueue enqueue_all) {
    const nb::gil_scoped_release release;
    const std::lock_guard lock(mutex_);
    enqueue_all();
    work();
    if (helping_) eventfd_write(alarm_, 1);  // it has other sockets to watch now
  }

  // All that can be done without waiting.
  void work() {
    try {
      for (bool moved = error_.empty(); moved;) {
        moved = false;
        for (size_t rank = 0; rank < peers_.size(); ++rank) moved |= send(rank);
        for (size_t rank = 0; rank < peers_.size(); ++rank) moved |= receive(rank);
      }
    } catch (const std::exception& error) {
      error_ = error.what();
    }
  }

  // These two return whether they finished a message.
  bool send(size_t rank) {
    Stream& out = peers_[rank].out;
    if (out.queue.empty() || out.blocked || !out.queue.front().has_turn()) return false;
    const Message& message = out.queue.front();
    if (!out.body) {
      out.length = message.bytes;
      if (message.job->packs) {
        auto* packed = reinterpret_cast<uint8_t*>(out.room(message.bytes));
        out.length = gradient_code::pack(message.data, message.bytes / 4, message.job->far[rank], packed);
      }
      out.body = out.length < message.bytes ? out.scratch.data() : message.data;
    }
    if (!transfer(rank, out, &out.length, true)) return false;
    message.job->bytes_sent += out.length;
    out.finish_message();
    return true;
  }

  bool receive(size_t rank) {
    Peer& peer = peers_[rank];
    Stream& in = peer.in;
    if (in.queue.empty() || in.blocked) return false;
    const Message& message = in.queue.front();
    Job& job = *message.job;
    if (!in.body) {
      // Part of a sum is read even before its turn, or two ranks could each wait for room to send to the other.
      in.body = message.in_sum() ? in.room(message.bytes) : message.data;
      in.length = job.packs ? 0 : message.bytes;
    }
    if (!in.length) {
      if (!transfer(rank, in, &peer.announced, false)) return false;
      in.length = std::clamp<uint64_t>(peer.announced, 1, message.bytes);
    }
    const bool whole = transfer(rank, in, &peer.announced, false);
    if (in.moved >= kHeader && peer.announced != in.length)
      fail(rank, "sent " + std::to_string(peer.announced) + " bytes, not " + std::to_string(message.bytes));
    if (!whole || !message.has_turn()) return false;

    const char* values = in.body;
    if (in.length < message.bytes) {
      unpacked_.resize(std::max(unpacked_.size(), message.bytes));
      if (!gradient_code::unpack(reinterpret_cast<uint8_t*>(in.body), in.length, unpacked_.data(), message.bytes / 4))
        fail(rank, "sent a part of a sum that cannot be unpacked");
      values = unpacked_.data();
    }
    if (message.adds)
      job.add(message.data, values, message.bytes);
    else if (message.in_sum())
      std::memcpy(message.data, values, message.bytes);
    job.seconds[rank] = std::chrono::duration<double>(Clock::now() - job.posted).count();
    in.finish_message();
    return true;
  }

  // Move what the socket allows of a stream's header and body. Returns whether both are through.
  bool transfer(size_t rank, Stream& stream, uint64_t* header, bool sends) {
    if (!stream.left()) return true;
    const size_t of_header = std::min(stream.moved, kHeader), of_body = stream.moved - of_header;
    iovec parts[] = {{reinterpret_cast<char*>(header) + of_header, kHeader - of_header},
                     {stream.body + of_body, stream.length - of_body}};
    msghdr both{};
    both.msg_iov = parts;
    both.msg_iovlen = 2;
    const int socket = peers_[rank].socket;
    const ssize_t moved =
        sends ? sendmsg(socket, &both, MSG_DONTWAIT | MSG_NOSIGNAL) : recvmsg(socket, &both, MSG_DONTWAIT);
    if (moved == 0) fail(rank, "closed its connection");
    if (moved < 0 && errno != EAGAIN && errno != EINTR) fail(rank, std::string("is cut off: ") + std::strerror(errno));
    stream.moved += std::max<ssize_t>(moved, 0);
    stream.blocked = stream.left() > 0;
    return !stream.blocked;
  }

  [[noreturn]] static void fail(size_t rank, const std::string& what) {
    throw std::runtime_error("rank " + std::to_string(rank) + " " + what);
  }

  // Until a blocked stream can go on, or the alarm rings, and for a second at most.
  void sleep(std::unique_lock<std::mutex>& lock) {
    std::vector<pollfd> watched;
    for (Peer& peer : peers_) {
      const short events = (peer.out.blocked ? POLLOUT : 0) | (peer.in.blocked ? POLLIN : 0);
      watched.push_back({events ? peer.socket : -1, events, 0});
      const int wanted = std::min(peer.in.left(), kBuffered);
      if (peer.in.blocked && std::exchange(peer.wakes_at, wanted) != wanted)
        setsockopt(peer.socket, SOL_SOCKET, SO_RCVLOWAT, &wanted, sizeof wanted);
    }
    watched.push_back({alarm_, POLLIN, 0});
    lock.unlock();
    // After a silence all are tried again, which finds out a message that is too short to wake us.
    const bool silent = poll(watched.data(), watched.size(), 1000) == 0;
    eventfd_t rings;
    if (watched.back().revents) eventfd_read(alarm_, &rings);
    lock.lock();
    for (size_t rank = 0; rank < peers_.size(); ++rank) {
      if (watched[rank].revents & ~POLLIN) peers_[rank].out.blocked = false;
      if (silent || watched[rank].revents & ~POLLOUT) peers_[rank].in.blocked = false;
    }
  }

  // Whether anything is left that the kernel would not finish by itself.
  bool needs_help() const {
    for (const Peer& peer : peers_) {
      size_t coming = 0;
      for (const Message& message : peer.in.queue) {
        if (message.in_sum()) return true;
        coming += message.bytes;
      }
      if (coming > kBuffered || !peer.out.queue.empty()) return true;
    }
    return false;
  }

  void help() {
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [this] { return helping_ || closing_; });
      if (closing_) return;
      if (error_.empty() && needs_help()) {
        sleep(lock);
        work();
      }
      helping_ = error_.empty() && needs_help();
      if (!helping_ || (awaited_ && !awaited_->messages)) changed_.notify_all();
    }
  }

  const std::chrono::duration<double> timeout_;
  const int alarm_;
  std::map<int64_t, Job> jobs_;  // changed only under Python's lock, as they hold its objects
  int64_t tickets_ = 0;

  std::mutex mutex_;  // guards all below, and the jobs' counts
  std::condition_variable changed_;
  std::vector<Peer> peers_;
  std::vector<char> unpacked_;
  std::string error_;  // once set, no array is touched again
  const Job* awaited_ = nullptr;
  bool helping_ = false, closing_ = false;
  std::thread helper_;
};

}  // namespace

NB_MODULE(_mesh, module) {
  nb::set_leak_warnings(false);  // a rank's connections last until its process ends
  nb::class_<Mesh>(module, "Mesh")
      .def(nb::init<const std::vector<int>&, double>())
      .def("swap", &Mesh::swap, nb::arg("sent").noconvert(), nb::arg("received").noconvert())
      .def("sum", &Mesh::sum, nb::arg("values").noconvert(), nb::arg("steps"), nb::arg("packs"), nb::arg("far"))
      .def("carry_on", &Mesh::carry_on)
      .def("wait", &Mesh::wait);
}
