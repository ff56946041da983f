// Files that are read whole, and files that appear whole or not at all.
#pragma once

#include <cstdio>
#include <memory>
#include <string>

namespace fastbev::detail {

using FileHandle = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

class InputFile {
 public:
  explicit InputFile(const char* path);
  size_t size() const { return size_; }
  void read(void* data, size_t size);

 private:
  std::string path_;
  FileHandle file_;
  size_t size_ = 0;
};

// As with a plain write, a link is followed and an existing file keeps its permissions.
class AtomicFile {
 public:
  explicit AtomicFile(const char* path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();
  void write(const void* data, size_t size);
  void commit();

 private:
  std::string path_, target_, temporary_;
  FileHandle file_;
  bool committed_ = false;
};

}  // namespace fastbev::detail
