#include "fastbev.h"
#include "report/findings.hpp"

namespace fastbev::app {

std::vector<Fact> facts(const Findings& findings) {
  const Board& board = findings.board;
  std::vector<Fact> all = {
      {"started", "Started", findings.started},
      {"bundle", "Bundle", findings.bundle},
      {"digest", "Digest of its manifest", findings.digest},
      {"precision", "Precision", findings.precision},
      {"images", "Images", findings.images},
      {"provider", "Provider",
       findings.provider + (findings.cuda_graph ? ", with CUDA graphs" : "")},
      {"reuse", "Reuse", findings.reuses ? "on" : "off"},
      {"board", "Board", board.model},
      {"processor", "Processor", board.processor},
      {"cpu_kernels", "CPU kernels",
       formatted("%s, threads: %d", fastbev_cpu_kernels(), fastbev_cpu_threads())},
      {"gpu", "GPU", board.gpu},
      {"power_mode", "Power mode", board.power_mode},
      {"power_source", "Watts are those of", board.power_source},
      {"fastbev", "fastbev", fastbev_version()},
      {"onnxruntime", "ONNX Runtime", findings.onnxruntime},
      {"cuda", "CUDA", board.cuda},
      {"driver", "Driver", board.driver},
      {"jetson_linux", "Jetson Linux", board.release},
      {"kernel", "Kernel", board.kernel}};
  if (!findings.root.empty()) all.push_back({"system_root", "System files under", findings.root});
  return all;
}

}  // namespace fastbev::app
