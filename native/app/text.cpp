#include "text.hpp"

#include <charconv>
#include <cmath>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>

namespace fastbev::app {
namespace {

// Of the character that starts the text, or 0 if it is not whole.
size_t utf8_length(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return 1;
  const size_t length = lead >= 0xf0 ? 4 : lead >= 0xe0 ? 3 : 2;
  if (lead < 0xc2 || lead > 0xf4 || length > text.size()) return 0;
  for (size_t k = 1; k < length; ++k) {
    if ((text[k] & 0xc0) != 0x80) return 0;
  }
  // Too long a form, a surrogate, or past the last character.
  const auto next = static_cast<uint8_t>(text[1]);
  if ((lead == 0xe0 && next < 0xa0) || (lead == 0xf0 && next < 0x90)) return 0;
  if ((lead == 0xed && next >= 0xa0) || (lead == 0xf4 && next >= 0x90)) return 0;
  return length;
}

}  // namespace

std::optional<int64_t> to_whole(std::string_view text) {
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return value;
}

std::optional<double> to_number(const std::string& text) {
  char* end = nullptr;
  const double value = std::strtod(text.c_str(), &end);
  if (text.empty() || end != text.c_str() + text.size()) return std::nullopt;
  return value;
}

std::string formatted(const char* format, ...) {
  va_list arguments, again;
  va_start(arguments, format);
  va_copy(again, arguments);
  std::string text(std::vsnprintf(nullptr, 0, format, arguments), '\0');
  (void)std::vsnprintf(text.data(), text.size() + 1, format, again);
  va_end(again);
  va_end(arguments);
  return text;
}

std::string joined(const Texts& parts, const char* separator) {
  std::string text;
  for (size_t n = 0; n < parts.size(); ++n) text.append(n > 0 ? separator : "").append(parts[n]);
  return text;
}

std::string as_utf8(std::string_view text) {
  std::string valid;
  while (!text.empty()) {
    const size_t length = utf8_length(text);
    valid += length == 0 ? "\ufffd" : text.substr(0, length);
    text.remove_prefix(length == 0 ? 1 : length);
  }
  return valid;
}

std::string json_text(std::string_view text) {
  std::string quoted = "\"";
  for (const char letter : as_utf8(text)) {
    if (static_cast<uint8_t>(letter) < ' ') {
      quoted += formatted("\\u%04x", letter);
    } else {
      quoted.append(letter == '"' || letter == '\\' ? "\\" : "").push_back(letter);
    }
  }
  return quoted + '"';
}

std::string json_number(double number, const char* format) {
  return std::isfinite(number) ? formatted(format, number) : "null";
}

std::string json_list(const Texts& values) { return "[" + joined(values, ",") + "]"; }

std::string json_object(const JsonMembers& members) {
  Texts parts;
  for (const auto& [key, value] : members) parts.push_back(json_text(key) + ":" + value);
  return "{" + joined(parts, ",") + "}";
}

}  // namespace fastbev::app
