// The CPU kernels, compiled once for each instruction set. Each call does one task of a job.
#pragma once

#include <cstddef>

#include "plan/picture.hpp"
#include "plan/strips.hpp"
#include "plan/walk.hpp"

namespace fastbev::detail::cpu {

// A part of the output: every layer of some rows and columns, for one sample of the batch.
struct Tile {
  int32_t batch, row, row_end, column, column_end;
};

constexpr int kPlanes = 16;  // the most channels in one call of gather_strided

struct Kernels {
  const char* name;
  // `stream` writes past the cache, for outputs too large to stay in it.
  void (*gather_channels_last)(const Gather&, const WalkLists&, int batch, int64_t step,
                               int64_t step_end, bool stream);
  void (*gather_strided)(const Gather&, const SampleLists&, Tile, int channel, int channel_end);
  // For packed pixels, in images whose offsets fit 32 bits.
  void (*render_band)(const Render&, const SampleLists&, const PassLists&, const Gain*, int band);
  void (*copy)(void* to, const void* from, size_t size);
};

const Kernels& kernels();

}  // namespace fastbev::detail::cpu
