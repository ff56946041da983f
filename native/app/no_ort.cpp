#include "networks.hpp"

namespace fastbev::app {

std::unique_ptr<Networks> open_onnxruntime(const Arguments& arguments, const std::string&) {
  throw std::runtime_error(
      "the " + arguments.text("--provider", "cpu") +
      " provider needs ONNX Runtime, which this build lacks: rebuild with "
      "`make app` or -DONNXRUNTIME_ROOT=FOLDER, or use `report --provider replay`");
}

std::string onnxruntime_version() { return ""; }
Texts available_providers() { return {}; }

}  // namespace fastbev::app
