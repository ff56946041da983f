#pragma once

#include <unistd.h>

#include <chrono>
#include <cmath>
#include <cstdio>

namespace fastbev::app {

inline double seconds_now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// On standard error: one line that is rewritten on a terminal, and a line now and then elsewhere.
class Progress {
 public:
  Progress() = default;
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() {
    if (on_terminal_) (void)std::fputs("\r\033[K", stderr);
  }

  bool is_due() const { return seconds_now() >= due_; }
  void show(const char* name, double share, double seconds_left) {
    const long long left = std::llround(seconds_left);
    (void)std::fprintf(stderr, "%s%s: %.0f%%, about %lld:%02lld:%02lld left in all%s",
                       on_terminal_ ? "\r" : "", name, 100 * share, left / 3600, left / 60 % 60,
                       left % 60, on_terminal_ ? "\033[K" : "\n");
    due_ = seconds_now() + (on_terminal_ ? 1 : 10);
  }

 private:
  const bool on_terminal_ = isatty(STDERR_FILENO) != 0;
  double due_ = seconds_now() + 1;
};

}  // namespace fastbev::app
