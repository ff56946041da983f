// As much of protobuf's encoding as it takes to rewrite an ONNX graph.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace fastbev::protobuf {

struct Malformed : std::exception {};

struct Field {
  uint64_t number = 0;
  int64_t value = 0;
  std::string_view bytes, whole;  // its contents if it is no varint, and all of it as it was
  bool is_varint = false;
};

inline uint64_t take_varint(std::string_view& rest) {
  uint64_t value = 0;
  for (int shift = 0; shift < 64 && !rest.empty(); shift += 7) {
    const uint64_t byte = static_cast<uint8_t>(rest.front());
    rest.remove_prefix(1);
    value |= (byte & 127) << shift;
    if (byte < 128) return value;
  }
  throw Malformed();
}

// Those with a number, or all for 0.
inline std::vector<Field> fields(std::string_view rest, uint64_t number = 0) {
  std::vector<Field> found;
  while (!rest.empty()) {
    const std::string_view start = rest;
    const uint64_t tag = take_varint(rest), wire = tag & 7;
    Field field{tag >> 3, 0, {}, {}, wire == 0};
    if (field.is_varint) {
      field.value = int64_t(take_varint(rest));
    } else {
      const uint64_t size = wire == 2 ? take_varint(rest) : wire == 1 ? 8 : wire == 5 ? 4 : ~0ull;
      if (size > rest.size()) throw Malformed();
      field.bytes = rest.substr(0, size);
      rest.remove_prefix(size);
    }
    field.whole = start.substr(0, start.size() - rest.size());
    if (number == 0 || field.number == number) found.push_back(field);
  }
  return found;
}

// Empty if it is absent.
inline Field field(std::string_view message, uint64_t number) {
  const std::vector<Field> found = fields(message, number);
  return found.empty() ? Field{} : found.back();
}

// Packed or not.
inline std::vector<int64_t> integers(std::string_view message, uint64_t number) {
  std::vector<int64_t> values;
  for (Field& each : fields(message, number)) {
    if (each.is_varint) values.push_back(each.value);
    while (!each.bytes.empty()) values.push_back(int64_t(take_varint(each.bytes)));
  }
  return values;
}

inline std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 128; value >>= 7) bytes += char(value | 128);
  return bytes += char(value);
}

inline std::string encoded(uint64_t number, int64_t value) {
  return varint(number << 3) + varint(uint64_t(value));
}

inline std::string encoded(uint64_t number, std::string_view bytes) {
  return (varint(number << 3 | 2) + varint(bytes.size())).append(bytes);
}

}  // namespace fastbev::protobuf
