#include "waiting.hpp"

#include <sys/eventfd.h>

#include <algorithm>
#include <atomic>
#include <csignal>

#include "errors.hpp"

namespace fastbev::app {
namespace {

std::atomic<bool> stopping{false};
// Any thread may get the signal, and it may come just before a wait begins.
int wake_up = -1;

void on_signal(int) {
  const int saved = errno;
  stopping = true;
  eventfd_write(wake_up, 1);
  errno = saved;
}

}  // namespace

void catch_signals() {
  wake_up = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  if (wake_up < 0) cannot("make", "an event");
  struct sigaction action{};
  action.sa_handler = on_signal;
  action.sa_flags = SA_RESTART | SA_RESETHAND;
  for (const int signal : {SIGTERM, SIGINT}) sigaction(signal, &action, nullptr);
  // The write then fails, and is reported.
  for (const int signal : {SIGPIPE, SIGXFSZ}) (void)std::signal(signal, SIG_IGN);
}

bool stop_asked() { return stopping; }

bool wait_for(std::vector<pollfd>& files, int milliseconds) {
  files.push_back({wake_up, POLLIN, 0});
  while (poll(files.data(), files.size(), milliseconds) < 0) {
    if (errno != EINTR) cannot("wait for", "a file");
  }
  files.pop_back();
  return std::any_of(files.begin(), files.end(), [](const pollfd& file) { return file.revents; });
}

}  // namespace fastbev::app
