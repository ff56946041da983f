#include "core/file.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <random>

#include "core/error.hpp"

namespace fastbev::detail {
namespace {

void require_io(bool succeeded, const char* verb, const std::string& path) {
  if (succeeded) return;
  if (errno == ENOMEM) throw std::bad_alloc();
  fail(FASTBEV_IO_ERROR, "cannot %s %.400s: %s", verb, path.c_str(), std::strerror(errno));
}

std::string without_links(const char* path) {
  const std::unique_ptr<char, void (*)(void*)> resolved(realpath(path, nullptr), std::free);
  return resolved != nullptr ? resolved.get() : path;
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
      target_(without_links(path)),
      temporary_(target_.substr(0, target_.rfind('/') + 1) + "." +
                 std::to_string(std::random_device()()) + ".tmp"),
      file_(nullptr, std::fclose) {
  // A rename asks only the folder's permission, and would replace even a device.
  struct stat old{};
  const bool exists = stat(path, &old) == 0;
  if (exists && !S_ISREG(old.st_mode)) {
    fail(FASTBEV_IO_ERROR, "cannot write %.400s: not a file", path);
  }
  require_io(!exists || access(path, W_OK) == 0, "write", path_);
  file_.reset(std::fopen(temporary_.c_str(), "wbxe"));
  require_io(file_ != nullptr, "write", path_);
  // Some file systems have no permissions to keep, and refuse this.
  if (exists) fchmod(fileno(file_.get()), old.st_mode & 0777);
}

AtomicFile::~AtomicFile() {
  if (!committed_) (void)std::remove(temporary_.c_str());
}

void AtomicFile::write(const void* data, size_t size) {
  require_io(std::fwrite(data, 1, size, file_.get()) == size, "write", path_);
}

void AtomicFile::commit() {
  require_io(std::fflush(file_.get()) == 0 && fsync(fileno(file_.get())) == 0 &&
                 std::rename(temporary_.c_str(), target_.c_str()) == 0,
             "write", path_);
  committed_ = true;
}

}  // namespace fastbev::detail
