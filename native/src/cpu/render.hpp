// One row of a surround view. A vector holds a pixel's channels.
#pragma once

#include "cpu/kernels.hpp"
#include "cpu/simd.hpp"

namespace fastbev::detail::cpu::FASTBEV_ISA {

typedef float Color __attribute__((vector_size(16)));

FASTBEV_INLINE Color load_color(const uint8_t* bytes) {
#if defined(__AVX2__)
  return _mm_cvtepi32_ps(_mm_cvtepu8_epi32(_mm_loadu_si32(bytes)));
#elif defined(__aarch64__)
  const uint8x8_t packed = vreinterpret_u8_u32(vdup_n_u32(read<uint32_t>(bytes)));
  return Color(vcvtq_f32_u32(vmovl_u16(vget_low_u16(vmovl_u8(packed)))));
#else
  return load(bytes);
#endif
}

// Rounded and saturated, in the low three bytes.
FASTBEV_INLINE uint32_t pack_color(Color color) {
#if defined(__x86_64__)
  const __m128i shorts = _mm_packs_epi32(_mm_cvtps_epi32(color), _mm_setzero_si128());
  return _mm_cvtsi128_si32(_mm_packus_epi16(shorts, shorts));
#elif defined(__aarch64__)
  const uint16x4_t shorts = vqmovn_u32(vcvtnq_u32_f32(float32x4_t(color)));
  return vget_lane_u32(vreinterpret_u32_u8(vqmovn_u16(vcombine_u16(shorts, shorts))), 0);
#else
  return bit_cast<uint32_t>(Codec<uint8_t>::narrow(color));
#endif
}

// Reads one byte past the second pixel of each row.
FASTBEV_INLINE Color sample_color(const uint8_t* top, const Image& image, const Sample& sample) {
  const uint8_t* bottom = top + image.row;
  Color left = load_color(top), right = load_color(top + image.column);
  left += (load_color(bottom) - left) * sample.down;
  right += (load_color(bottom + image.column) - right) * sample.down;
  return left + (right - left) * sample.right;
}

FASTBEV_INLINE bool has_packed_pixels(const Render& render) {
  bool packed = render.picture.channel == 1;
  for (int i = 0; i < render.camera_count; ++i) {
    const Image& image = render.cameras[i];
    packed &= image.data == nullptr || (image.channel == 1 && image.column >= 3);
  }
  return packed;
}

inline void render_row(const Render& render, const SampleLists& table, const Gain* gains, int row) {
  const SampleLists lists = table;
  const int width = render.picture.width;
  if (!has_packed_pixels(render)) {
    for (int column = 0; column < width; ++column) render_pixel(render, lists, gains, row, column);
    return;
  }
  constexpr int kAhead = 24;
  const uint32_t* starts = lists.starts + int64_t{row} * width;
  const uint32_t row_end = starts[width];
  const int64_t step = render.picture.column;
  const bool any_dropped = render.any_dropped;
  uint8_t* out = render.picture.at({0, row, 0});
  for (int column = 0; column < width; ++column, out += step) {
    Color color = {};
    float total = 0;
    bool plain = true;
    for (uint32_t i = starts[column], end = starts[column + 1]; i < end; ++i) {
      const Sample sample = lists.samples[i];
      if (sample.weight < 0 && !any_dropped) break;
      const Pixel pixel = lists.packing.unpack(sample.pixel);
      const Image& image = render.cameras[pixel.layer];
      if (image.data == nullptr) continue;
      if (pixel.column + 2 >= image.width) {  // the spare byte might lie outside the image
        plain = false;
        break;
      }
      const float weight = fabsf(sample.weight);
      color += sample_color(image.at(pixel), image, sample) *
               (read<Color>(gains + pixel.layer) * weight);
      total += weight;
    }
    if (!plain || total == 0) {
      render_pixel(render, lists, gains, row, column);
      continue;
    }
    const uint32_t packed = pack_color(total == 1 ? color : color / total);
    std::memcpy(out, &packed, 3);
  }
  (void)kAhead;
  (void)row_end;
}

}  // namespace fastbev::detail::cpu::FASTBEV_ISA
