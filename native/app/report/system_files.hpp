// Small files of the system, any of which may be missing or unreadable.
#pragma once

#include "report/board.hpp"

namespace fastbev::app {

// The rest of the first line that has `key`, trimmed; or else empty.
std::string text_in(const std::string& path, const std::string& key = "");
// The number that starts that text, times `scale`.
Reading number_in(const std::string& path, double scale = 1, const std::string& key = "");
// The paths in a folder whose names start so, in order.
Texts entries(const std::string& folder, const std::string& start);
// Of those whose file `label` holds one of the names.
Texts labelled(const Texts& folders, const std::string& label, const Texts& names);
// A sensor of the greatest number in one file of each folder.
std::function<Reading()> greatest(const Texts& folders, const std::string& file, double scale);

}  // namespace fastbev::app
