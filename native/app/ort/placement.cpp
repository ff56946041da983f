#include "placement.hpp"

#include <filesystem>
#include <fstream>

#include "errors.hpp"
#include "provider.hpp"

namespace fastbev::app {

PlacementProbe::PlacementProbe(OrtSessionOptions* options) {
  const char* chosen = std::getenv("TMPDIR");
  const std::string parent = chosen != nullptr && *chosen != '\0' ? chosen : "/tmp";
  folder_ = parent + "/fastbev-XXXXXX";
  if (mkdtemp(folder_.data()) == nullptr) cannot("make a folder in TMPDIR,", parent);
  ort_check(ort().EnableProfiling(options, (folder_ + "/profile").c_str()));
}

PlacementProbe::~PlacementProbe() {
  std::error_code ignored;
  std::filesystem::remove_all(folder_, ignored);
}

Placement PlacementProbe::finish(OrtSession* session) const {
  OrtAllocator* allocator = nullptr;
  char* path = nullptr;
  ort_check(ort().GetAllocatorWithDefaultOptions(&allocator));
  ort_check(ort().SessionEndProfiling(session, allocator, &path));
  std::ifstream profile(path);
  allocator->Free(allocator, path);

  // An event is a line, and a node's has "provider" : "NAME".
  constexpr std::string_view kKey = "\"provider\"";
  Placement placement;
  std::string last;
  for (std::string line; std::getline(profile, line); last = line) {
    const size_t key = line.rfind(kKey);
    if (key == line.npos) continue;
    const size_t start = line.find('"', key + kKey.size()) + 1;
    ++placement[short_name(line.substr(start, line.find('"', start) - start))];
  }
  if (last != "]") throw std::runtime_error("ONNX Runtime could not write a profile in " + folder_);
  return placement;
}

}  // namespace fastbev::app
