// Gathers whose samples come from a table.
#include "cuda/gather.cuh"
#include "cuda/sum_rows.cuh"

namespace fastbev::detail::cuda {
namespace {

__device__ __forceinline__ Spot spot_of(const Sample& sample, Packing packing) {
  const Pixel pixel = packing.unpack(sample.pixel);
  return {pixel.layer,
          {pixel.column, sample.right, 1, {}},
          {pixel.row, sample.down, 1, {}},
          sample.weight};
}

struct ListSource : Unshared {
  static constexpr bool kMany = true;
  struct Cursor {
    uint32_t next, end;
  };
  SampleLists lists;
  Extent extent;

  __device__ Cursor open(int, const void*, Pixel pixel) const {
    const uint32_t* start = lists.starts + extent.index(pixel.layer, pixel.row, pixel.column);
    return {__ldg(start), __ldg(start + 1)};
  }

  __device__ bool next(const void*, Cursor& cursor, Spot& spot) const {
    if (cursor.next == cursor.end) return false;
    spot = spot_of(load_sample(lists.samples + cursor.next++), lists.packing);
    return true;
  }
};

struct LookupSource : Unshared {
  using Cursor = uint32_t;
  const uint32_t* pixels;
  Packing packing;
  Extent extent;

  __device__ Cursor open(int, const void*, Pixel pixel) const {
    return __ldg(pixels + extent.index(pixel.layer, pixel.row, pixel.column));
  }

  __device__ bool next(const void*, Cursor& cursor, Spot& spot) const {
    const uint32_t pixel = cursor;
    cursor = kNoPixel;
    spot = spot_of({pixel, 0, 0, 1}, packing);
    return pixel != kNoPixel;
  }
};

// The nearest samples of a gradient's table.
struct LongLists {
  struct List : ListEnds {
    uint32_t start;
  };
  Gather job;
  SampleLists lists;

  __device__ List open(int batch, uint32_t index) const {
    const uint32_t start = lists.starts[index];
    return {{element(job.from.data, job.dtype, batch * job.from.batch),
             element(job.to.data, job.dtype,
                     batch * job.to.batch + job.to.offset(job.to_extent.pixel(index))),
             int(lists.starts[index + 1] - start)},
            start};
  }

  __device__ Term<int64_t> term(const List& list, int i) const {
    const Sample sample = load_sample(lists.samples + list.start + i);
    return {job.from.offset(lists.packing.unpack(sample.pixel)), sample.weight};
  }
};

}  // namespace

void gather(Queue queue, const Gather& whole, const Table& table) {
  constexpr uint32_t kLongList = 8;
  const OnDevice current(queue.device);
  const DeviceTable& on_device = table.uploads.get<DeviceTable>(queue.device, table);
  const cudaStream_t stream = stream_of(queue);
  for_each_launch(whole, [&](const Gather& job, int64_t) {
    if (on_device.lookup != nullptr && has_wide_pixels(job)) {
      launch_copy(stream, job, LookupSource{{}, on_device.lookup.get(), table.packing, table.to});
    } else if (!job.bilinear && on_device.longest_list > kLongList && job.dtype != FASTBEV_UINT8 &&
               runs_along_channels(job)) {
      launch_sum_rows(stream, LongLists{job, on_device.lists},
                      {job.dtype, job.channels, has_wide_pixels(job)}, job.batch, table.to.size(),
                      int64_t{on_device.longest_list} * table.to.size() / 16);
    } else {
      launch_gather(stream, job, ListSource{{}, on_device.lists, table.to});
    }
  });
}

}  // namespace fastbev::detail::cuda
