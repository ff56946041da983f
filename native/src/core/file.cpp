#include "core/file.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <random>

#include "core/error.hpp"

namespace fastbev::detail {
namespace {

void require_io(bool succeeded, const char* verb, const std::string& path) {
  if (!succeeded) {
    fail(FASTBEV_IO_ERROR, "cannot %s %.400s: %s", verb, path.c_str(), std::strerror(errno));
  }
}

}  // namespace

InputFile::InputFile(const char* path) : path_(path), file_(nullptr, std::fclose) {
  struct stat status{};
  require_io(stat(path, &status) == 0, "read", path_);
  if (!S_ISREG(status.st_mode)) fail(FASTBEV_IO_ERROR, "cannot read %.400s: not a file", path);
  file_.reset(std::fopen(path, "rbe"));
  // The open file gives the size, since a writer may have replaced the path meanwhile.
  require_io(file_ != nullptr && fstat(fileno(file_.get()), &status) == 0, "read", path_);
  size_ = status.st_size;
}

void InputFile::read(void* data, size_t size) {
  errno = EIO;
  require_io(std::fread(data, 1, size, file_.get()) == size, "read", path_);
}

AtomicFile::AtomicFile(const char* path)
    : path_(path),
      temporary_(path_ + "." + std::to_string(std::random_device()()) + ".tmp"),
      file_(std::fopen(temporary_.c_str(), "wbxe"), std::fclose) {
  require_io(file_ != nullptr, "write", path_);
}

AtomicFile::~AtomicFile() {
  if (!committed_) std::remove(temporary_.c_str());
}

void AtomicFile::write(const void* data, size_t size) {
  require_io(std::fwrite(data, 1, size, file_.get()) == size, "write", path_);
}

void AtomicFile::commit() {
  require_io(std::fflush(file_.get()) == 0 && fsync(fileno(file_.get())) == 0 &&
                 std::rename(temporary_.c_str(), path_.c_str()) == 0,
             "write", path_);
  committed_ = true;
}

}  // namespace fastbev::detail
