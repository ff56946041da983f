// Choosing where to cut a run of layers into kernels, and each kernel's tiling.
#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>

#include "../../../common/hash.hpp"
#include "core/file.hpp"
#include "engine/launching.hpp"
#include "ops/cuda/queues.hpp"
#include "ops/cuda/runtime.hpp"

namespace fastbev::detail::engine::tiled {
namespace {

// A kernel that the estimate puts this far behind its layers' best cuts is not timed.
constexpr double kHopeless = 1.25;
// A search times each kernel on its own and with its maps in the caches. A frame also pays for its
// start, and may have to move its bytes at the memory's rate. In float16, fusing to spare that many
// bytes costs more than it saves.
constexpr double kMicrosecondsPerKernel = 1.5;
constexpr double kMicrosecondsPerInt8Byte = 4e-7, kMicrosecondsPerFloat16Byte = 5e-8;
constexpr size_t kFinalists = 6;

struct Cut {
  int32_t first, end;
  Tiling tiling;
};

// How many tilings of a kernel are timed. With 0 the estimate decides.
size_t tilings_to_time() {
  const char* setting = std::getenv("FASTBEV_SEARCH");
  if (setting == nullptr || *setting == '\0') return 48;
  char* end = nullptr;
  const long count = std::strtol(setting, &end, 10);
  FASTBEV_REQUIRE(*end == '\0' && count >= 0 && count <= 1000,
                  "FASTBEV_SEARCH must be a whole number from 0 to 1000");
  return size_t(count);
}

// All that a kernel's time depends on: shapes, types, and which layer reads which.
uint64_t signature(const LayerList& list, const std::vector<int32_t>& last, int32_t first,
                   int32_t end) {
  Hash hash;
  const auto add = [&](const auto& plain) { hash.add_bytes(&plain, sizeof plain); };
  std::map<BufferId, size_t> order;
  std::map<std::pair<std::vector<int32_t>, std::vector<int32_t>>, size_t> tables;
  const auto add_buffer = [&](BufferId id) {
    add(order.try_emplace(id, order.size()).first->second), add(list.buffers[id].type);
  };
  const auto add_source = [&](const Source& source) {
    add_buffer(source.buffer), add(source.shape), add(source.rows.size());
    // Sources share a load only if their tables are equal, which decides what tilings fit.
    add(tables.try_emplace({source.rows, source.columns}, tables.size()).first->second);
  };
  for (int32_t i = first; i < end; ++i) {
    const Layer& layer = list.layers[i];
    add(layer.shape), add(i > first && layer.joins);
    if (const auto* pool = std::get_if<MaxPool>(&layer.details)) {
      add_source(pool->input), add(pool->window);
    } else {
      const auto& convolution = std::get<Convolution>(layer.details);
      if (convolution.input) {
        add_source(*convolution.input), add(convolution.window), add(convolution.groups);
      }
      std::for_each(convolution.addends.begin(), convolution.addends.end(), add_source);
      add(convolution.table.size()), add(convolution.mask.size());
    }
    for (const BufferId id : layer.writes) add_buffer(id), add(last[id] >= end);
  }
  return hash.value();
}

class Search {
 public:
  Search(const LayerList& list, cuda::Queue queue, int32_t side)
      : list_(list),
        last_(last_readers(list)),
        limits_(device_limits()),
        queue_(queue),
        side_(greater(side, 1)),
        count_(tilings_to_time()) {}

  Fusion fusion(int32_t first, int32_t end) const { return {list_, last_, first, end}; }

  std::vector<Cut> cuts(int32_t first, int32_t end) {
    const std::filesystem::path file = cache_file(first, end);
    if (std::optional<std::vector<Cut>> kept = recalled(file, first, end)) return *kept;
    const std::vector<Cut> found = cheapest(first, end);
    keep(file, found, first);
    return found;
  }

 private:
  // A shortest path over the places between layers. A layer that fits nowhere has no Cut.
  std::vector<Cut> cheapest(int32_t first, int32_t end) {
    struct Way {
      double time = 0;
      std::vector<Cut> cuts;
    };
    std::vector<Way> ways(1);
    // By the estimate, the least time from each earlier place to here.
    std::vector<std::vector<double>> guesses(end - first + 1, std::vector<double>(end - first + 1));
    for (int32_t to = first + 1; to <= end; ++to) {
      Way best{INFINITY, {}};
      for (int32_t from = to - 1; from >= greater(first, to - kMaxSteps); --from) {
        if (from < to - 1 && !list_.layers[from + 1].joins) break;
        double& guess = guesses[from - first][to - first] = INFINITY;
        for (int32_t middle = from + 1; middle < to; ++middle) {
          guess = lesser(
              guess, guesses[from - first][middle - first] + guesses[middle - first][to - first]);
        }
        const std::optional<Candidate> found = quickest(from, to, guess);
        if (!found && from < to - 1) continue;
        Way way = ways[from - first];
        if (found) {
          way.time += found->microseconds;
          way.cuts.push_back({from, to, found->tiling});
        }
        if (way.time < best.time) best = std::move(way);
      }
      ways.push_back(std::move(best));
    }
    return ways.back().cuts;
  }

  // With its time in a frame. It lowers `guess` to the estimate of that.
  std::optional<Candidate> quickest(int32_t first, int32_t end, double& guess) {
    const Fusion layers = fusion(first, end);
    const auto [entry, is_new] = known_.try_emplace(signature(list_, last_, first, end));
    Known& known = entry->second;
    if (is_new) known.likely = candidates(layers, limits_, greater(count_, size_t{1}), side_);
    if (known.likely.empty()) return {};
    const double estimate = known.likely.front().microseconds;
    const double per_byte =
        layers.type() == Type::kInt8 ? kMicrosecondsPerInt8Byte : kMicrosecondsPerFloat16Byte;
    const double more = kMicrosecondsPerKernel + per_byte * double(layers.bytes());
    if (estimate + more > kHopeless * guess) return {};
    guess = lesser(guess, estimate + more);
    if (!known.timed && count_ > 0) {
      time(layers, known.likely, estimate > 30 ? 1 : 3);
      known.likely.resize(lesser(known.likely.size(), kFinalists));
      time(layers, known.likely, int(clamp(200 / estimate, 3.0, 12.0)));
      known.likely.insert(known.likely.begin(), {{}, estimate});
      known.timed = true;
    }
    const Candidate& best = known.likely[known.timed];
    return Candidate{best.tiling, best.microseconds + more};
  }

  // On made-up numbers. It sorts them, the quickest first.
  void time(const Fusion& layers, std::vector<Candidate>& found, int repeats) {
    std::vector<Layout> layouts;
    size_t size = 0;
    for (const Candidate& each : found) {
      const Job& job = layouts.emplace_back(layers.laid_out(each.tiling)).job;
      size = greater(size, size_t(greater(job.part_weight_bytes, job.scale_bytes)) * job.parts);
    }
    std::map<BufferId, size_t> offsets;
    for (const std::vector<BufferId>& ids : {layers.reads(), layers.writes()}) {
      for (const BufferId id : ids) {
        offsets[id] = size = size_t(ceil_div(int64_t(size), 256)) * 256;
        size += size_t(list_.buffers[id].bytes());
      }
    }
    if (size > scratch_size_) {
      scratch_.reset();
      scratch_.reset(static_cast<char*>(cuda::allocate(queue_.device, size, false)));
      cuda::check(cudaMemsetAsync(scratch_.get(), 1, scratch_size_ = size, cuda::stream_of(queue_)),
                  "clear memory");
    }
    const Packed packed = layers.pack(layouts[0], 0, false);
    const cuda::DeviceArray<char> constants = cuda::upload(packed.bytes);
    std::vector<std::function<void()>> launches;
    for (size_t i = 0; i < found.size(); ++i) {
      Job& job = layouts[i].job;
      layers.point(job, packed, constants.get());
      layers.point(job, [&](BufferId id) { return Address{scratch_.get() + offsets[id]}; });
      job.weights = job.scales = scratch_.get();
      launches.emplace_back(
          [&, i] { launch_job(queue_, layers.type(), found[i].tiling, layouts[i]); });
    }
    const std::vector<double> times = time_each(queue_, launches, repeats);
    for (size_t i = 0; i < found.size(); ++i) found[i].microseconds = times[i];
    std::stable_sort(found.begin(), found.end(), [](const Candidate& a, const Candidate& b) {
      return a.microseconds < b.microseconds;
    });
  }

  // Empty if there is nothing worth keeping, or nowhere to keep it.
  std::filesystem::path cache_file(int32_t first, int32_t end) const {
    const char *cache = std::getenv("XDG_CACHE_HOME"), *home = std::getenv("HOME");
    const bool named = cache != nullptr && *cache == '/';
    if (count_ == 0 || (!named && (home == nullptr || *home != '/'))) return {};
    fastbev_device_info device{};
    cuda::describe_device(queue_.device, device);
    std::ostringstream key;
    key << fastbev_version() << ' ' << device.name << ' ' << limits_.multiprocessors << ' ' << side_
        << ' ' << count_ << ' ' << signature(list_, last_, first, end);
    Hash hash;
    hash.add_bytes(key.str().data(), key.str().size());
    return (named ? std::filesystem::path(cache) : std::filesystem::path(home) / ".cache") /
           "fastbev" / "tilings" / std::to_string(hash.value());
  }

  // A file that is damaged, or that does not fit these layers, is as good as none.
  std::optional<std::vector<Cut>> recalled(const std::filesystem::path& file, int32_t first,
                                           int32_t end) const {
    std::ifstream lines(file);
    std::vector<Cut> found;
    int32_t count = -1, done = 0;
    if (!(lines >> count) || count < 0) return {};
    for (Cut cut{}; int32_t(found.size()) < count; done = cut.end) {
      Tiling& tiling = cut.tiling;
      lines >> cut.first >> cut.end >> tiling.shape >> tiling.rows >> tiling.columns >>
          tiling.part_channels >> tiling.warps >> tiling.splits;
      if (!lines || cut.first < done || cut.end <= cut.first || cut.end > end - first) return {};
      if (!fusion(first + cut.first, first + cut.end).lay_out(tiling, limits_.shared_bytes))
        return {};
      found.push_back({first + cut.first, first + cut.end, tiling});
    }
    return found;
  }

  // Without a cache the next opening is only slower.
  static void keep(const std::filesystem::path& file, const std::vector<Cut>& cuts, int32_t first) {
    std::error_code failed;
    std::filesystem::create_directories(file.parent_path(), failed);
    if (failed) return;
    std::ostringstream text;
    text << cuts.size() << '\n';
    for (const auto& [from, to, tiling] : cuts) {
      text << from - first << ' ' << to - first << ' ' << tiling.shape << ' ' << tiling.rows << ' '
           << tiling.columns << ' ' << tiling.part_channels << ' ' << tiling.warps << ' '
           << tiling.splits << '\n';
    }
    try {
      AtomicFile out(file.c_str(), refuse_writing);
      out.write(text.str().data(), text.str().size());
      out.commit();
    } catch (const Failure&) {  // NOLINT(bugprone-empty-catch)
    }
  }

  struct Known {
    std::vector<Candidate> likely;  // once it is timed: the best estimate, then the quickest
    bool timed = false;
  };

  const LayerList& list_;
  const std::vector<int32_t> last_;
  const Limits limits_;
  const cuda::Queue queue_;
  const int32_t side_;
  const size_t count_;
  std::map<uint64_t, Known> known_;
  cuda::DeviceArray<char> scratch_;
  size_t scratch_size_ = 0;
};

// How far the results of the layers up to `end` depend on each buffer. It clears `same` unless
// every layer keeps each pixel in its place.
std::map<BufferId, int32_t> margins(const LayerList& list, int32_t first, int32_t end, bool& same) {
  std::map<BufferId, int32_t> found;
  const Shape& map = list.layers[end - 1].shape;
  for (int32_t i = end - 1; i >= first; --i) {
    const auto* convolution = std::get_if<Convolution>(&list.layers[i].details);
    same &= convolution && list.layers[i].shape.rows == map.rows &&
            list.layers[i].shape.columns == map.columns;
    if (!same) break;
    int32_t own = 0;
    for (const BufferId id : list.layers[i].writes) own = greater(own, found[id]);
    const auto read = [&](const Source& source, int32_t reach) {
      same &= source.rows.empty() && source.shape.rows == map.rows &&
              source.shape.columns == map.columns;
      found[source.buffer] = greater(found[source.buffer], own + reach);
    };
    for (const Source& addend : convolution->addends) read(addend, 0);
    for (int axis = 0; axis < 2 && convolution->input; ++axis) {
      const Window& window = convolution->window;
      const int32_t after = (window.size[axis] - 1) * window.dilation[axis] - window.padding[axis];
      same &= window.stride[axis] == 1;
      read(*convolution->input, greater(window.padding[axis], after));
    }
  }
  return found;
}

}  // namespace
}  // namespace fastbev::detail::engine::tiled

namespace fastbev::detail::engine {

std::vector<std::unique_ptr<Kernel>> make_kernels(const LayerList& list, int32_t first, int32_t end,
                                                  cuda::Queue queue, int32_t reuse_side) {
  using namespace tiled;
  const cuda::OnDevice current(queue.device);
  // The default stream cannot be captured.
  const std::unique_ptr<void, void (*)(void*)> stream(cuda::create_stream(queue.device),
                                                      cuda::destroy_stream);
  const bool is_default = reinterpret_cast<uintptr_t>(queue.stream) <= 2;
  Search search(list, {queue.device, is_default ? stream.get() : queue.stream}, reuse_side);
  bool skips = reuse_side > 0;
  std::map<BufferId, int32_t> reaches = margins(list, first, end, skips);
  std::vector<Choice> choices;
  for (const Cut& cut : search.cuts(first, end)) {
    const Fusion layers = search.fusion(cut.first, cut.end);
    int32_t margin = 0;
    for (const BufferId id : layers.writes()) margin = greater(margin, reaches[id]);
    choices.push_back({layers, cut.tiling, skips ? margin : -1});
  }
  return tiled_kernels(choices);
}

}  // namespace fastbev::detail::engine
