#include "report/system_files.hpp"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <fstream>

namespace fastbev::app {

std::string text_in(const std::string& path, const std::string& key) {
  constexpr std::string_view kBlank(" \t\r:\0", 5);
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    const size_t found = line.find(key);
    if (found == line.npos) continue;
    line.erase(0, line.find_first_not_of(kBlank, found + key.size()));
    return line.substr(0, line.find_last_not_of(kBlank) + 1);
  }
  return "";
}

Reading number_in(const std::string& path, double scale, const std::string& key) {
  const std::string text = text_in(path, key);
  const Reading number = to_number(text.substr(0, text.find(' ')));
  if (!number || !std::isfinite(*number)) return std::nullopt;
  return *number * scale;
}

Texts entries(const std::string& folder, const std::string& start) {
  Texts paths;
  std::error_code missing;
  for (const auto& entry : std::filesystem::directory_iterator(folder, missing)) {
    if (entry.path().filename().string().rfind(start, 0) == 0) paths.push_back(entry.path());
  }
  std::sort(paths.begin(), paths.end());
  return paths;
}

Texts labelled(const Texts& folders, const std::string& label, const Texts& names) {
  Texts found;
  std::copy_if(folders.begin(), folders.end(), std::back_inserter(found), [&](const auto& folder) {
    return std::count(names.begin(), names.end(), text_in(folder + "/" + label)) > 0;
  });
  return found;
}

std::function<Reading()> greatest(const Texts& folders, const std::string& file, double scale) {
  return [=] {
    Reading most;
    for (const std::string& folder : folders) {
      most = std::max(most, number_in(folder + "/" + file, scale));
    }
    return most;
  };
}

}  // namespace fastbev::app
