#include "waiting.hpp"

#include <sys/eventfd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <ctime>

#include "errors.hpp"

namespace fastbev::app {
namespace {

// Any thread may get the signal, and it may come just before a wait begins.
int wake_up = -1;
std::atomic<int64_t> first_signal_ms{0};

// A later signal ends the program at once. `timeout` and some wrappers deliver the first one twice.
void on_signal(int number) {
  const int saved = errno;
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC, &now);
  const int64_t milliseconds = int64_t{now.tv_sec} * 1000 + now.tv_nsec / 1'000'000;
  int64_t first = 0;
  if (!first_signal_ms.compare_exchange_strong(first, milliseconds) &&
      milliseconds > first + 1000) {
    (void)std::signal(number, SIG_DFL);
    (void)raise(number);
  }
  eventfd_write(wake_up, 1);
  errno = saved;
}

}  // namespace

void catch_signals() {
  wake_up = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  if (wake_up < 0) cannot("make", "an event");
  struct sigaction action{};
  action.sa_handler = on_signal;
  action.sa_flags = SA_RESTART;
  for (const int signal : {SIGTERM, SIGINT}) sigaction(signal, &action, nullptr);
  // The write then fails, and is reported.
  for (const int signal : {SIGPIPE, SIGXFSZ}) (void)std::signal(signal, SIG_IGN);
}

bool stop_asked() { return first_signal_ms != 0; }

bool wait_for(std::vector<pollfd>& files, int milliseconds) {
  files.push_back({wake_up, POLLIN, 0});
  while (poll(files.data(), files.size(), milliseconds) < 0) {
    if (errno != EINTR) cannot("wait for", "a file");
  }
  files.pop_back();
  return std::any_of(files.begin(), files.end(), [](const pollfd& file) { return file.revents; });
}

}  // namespace fastbev::app
