#include "output.hpp"

#include <fcntl.h>
#include <limits.h>
#include <sys/stat.h>

#include <fstream>

#include "errors.hpp"

namespace fastbev::app {
namespace {

constexpr int kGraceMilliseconds = 2000, kRetryMilliseconds = 20;

bool holds_results(const std::string& path) {
  constexpr std::string_view kStart = "{\"format\":";
  std::string start(kStart.size(), '\0');
  std::ifstream(path).read(start.data(), start.size());
  return start == kStart;
}

}  // namespace

Output::Output(const std::string& path, const Texts& inputs) : path_(path) {
  if (path == "-") {
    path_ = "standard output";
    file_ = Descriptor(dup(STDOUT_FILENO));
    if (file_.get() < 0) cannot("write", path_);
  }
  struct stat target{}, input{};
  if ((path == "-" ? fstat(file_.get(), &target) : stat(path.c_str(), &target)) != 0) return;
  regular_ = S_ISREG(target.st_mode);
  for (const std::string& name : inputs) {
    if ((regular_ || S_ISFIFO(target.st_mode)) && stat(name.c_str(), &input) == 0 &&
        input.st_dev == target.st_dev && input.st_ino == target.st_ino) {
      throw UsageError("cannot write " + path_ + ": it is the input " + name);
    }
  }
  if (path != "-" && regular_ && target.st_size > 0 && !holds_results(path)) {
    throw UsageError("cannot write " + path + ": it exists, and does not hold earlier results");
  }
}

void Output::open_file() {
  struct stat status{};
  for (std::vector<pollfd> nothing;; wait_for(nothing, kRetryMilliseconds)) {
    const int flags = O_WRONLY | O_CREAT | O_TRUNC | O_NONBLOCK | O_CLOEXEC;
    file_ = Descriptor(open(path_.c_str(), flags, 0666));
    if (file_.get() >= 0) break;
    const bool awaits_reader =
        errno == ENXIO && stat(path_.c_str(), &status) == 0 && S_ISFIFO(status.st_mode);
    if (!awaits_reader) cannot("write", path_);
    if (stop_asked()) throw std::runtime_error("cannot write " + path_ + ": nothing reads it");
  }
  regular_ = fstat(file_.get(), &status) == 0 && S_ISREG(status.st_mode);
}

void Output::wait_for_room() const {
  std::vector<pollfd> file{{file_.get(), POLLOUT, 0}};
  if (!wait_for(file, -1) && poll(file.data(), 1, kGraceMilliseconds) <= 0) {
    throw std::runtime_error("cannot write " + path_ + ": its reader has stalled");
  }
}

void Output::write_line(const std::string& line) {
  if (file_.get() < 0) open_file();
  const std::string whole = line + '\n';
  for (size_t done = 0; done < whole.size();) {
    wait_for_room();
    // A pipe that has room takes this much without blocking.
    const size_t size = std::min(whole.size() - done, regular_ ? whole.size() : PIPE_BUF);
    const ssize_t written = write(file_.get(), whole.data() + done, size);
    if (written >= 0) {
      done += written;
    } else if (errno != EAGAIN && errno != EINTR) {
      const int reason = errno;
      const auto line_start = [&] {
        return lseek(file_.get(), -static_cast<off_t>(done), SEEK_CUR);
      };
      const bool whole_lines = done == 0 || !regular_ || ftruncate(file_.get(), line_start()) == 0;
      errno = reason;
      cannot(whole_lines ? "write" : "finish a line of", path_);
    }
  }
}

}  // namespace fastbev::app
