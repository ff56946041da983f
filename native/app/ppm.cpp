#include "ppm.hpp"

#include <sys/stat.h>

#include <fstream>

#include "cameras.hpp"
#include "errors.hpp"

namespace fastbev::app {
namespace {

int64_t header_number(std::istream& file) {
  while ((file >> std::ws).peek() == '#') file.ignore(4096, '\n');
  int64_t number = 0;
  file >> number;
  return number;
}

}  // namespace

std::optional<std::string> numbered(const std::string& pattern, int64_t number) {
  const size_t start = pattern.rfind('%');
  if (start == pattern.npos) return std::nullopt;
  const size_t end = pattern.find_first_not_of("0123456789", start + 1);
  if (end > start + 3 || pattern[end] != 'd') return std::nullopt;
  const auto width = to_whole(pattern.substr(start + 1, end - start - 1)).value_or(0);
  return pattern.substr(0, start) +
         formatted("%0*lld", static_cast<int>(width), static_cast<long long>(number)) +
         pattern.substr(end + 1);
}

bool read_ppm(const std::string& path, const fastbev_image& image, uint8_t* pixels) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0 && errno == ENOENT) return false;
  const auto refuse = [&](const std::string& fault) { throw std::runtime_error(path + fault); };
  if (status.st_mode != 0 && !S_ISREG(status.st_mode)) refuse(" is not a file");
  std::ifstream file(path, std::ios::binary);
  if (!file) cannot("read", path);
  if (file.get() != 'P' || file.get() != '6') refuse(" is not a binary PPM file (P6)");
  const int64_t width = header_number(file), height = header_number(file);
  if (header_number(file) != 255 || !std::isspace(file.get()))
    refuse(" is not a PPM file of 8 bits");
  if (width != image.width || height != image.height) {
    refuse(" is " + std::to_string(width) + "x" + std::to_string(height) +
           formatted(", but its camera is %dx%d: see --size", image.width, image.height));
  }
  if (!file.read(reinterpret_cast<char*>(pixels), image_bytes(image))) refuse(" is cut short");
  return true;
}

}  // namespace fastbev::app
