#pragma once

#include "text.hpp"
#include "waiting.hpp"

namespace fastbev::app {

// Writes each line at once, and throws if it cannot.
class Output {
 public:
  // "-" is standard output. Only a file of earlier results is replaced, and only by the first line.
  Output(const std::string& path, const Texts& inputs);
  void write_line(const std::string& line);

 private:
  void open_file();
  void wait_for_room() const;

  std::string path_;
  Descriptor file_;
  bool regular_ = false;
};

}  // namespace fastbev::app
