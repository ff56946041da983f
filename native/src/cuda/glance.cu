// A block takes one glance at one camera, with a thread for each run.
#include "cuda/launch.cuh"
#include "cuda/operators.hpp"

namespace fastbev::detail::cuda {
namespace {

static_assert(sizeof(Glances) <= 4000);

__global__ void __launch_bounds__(Glance::kRuns) take_glances(const Glances job) {
  __shared__ Glance runs[Glance::kRuns];
  const GlancedRows& rows = job.cameras[blockIdx.y];
  if (rows.data == nullptr) return;
  const unsigned thread = threadIdx.x;
  runs[thread] = rows.run(blockIdx.x * Glance::kRuns + thread);
  for (unsigned half = Glance::kRuns / 2; half > 0; half /= 2) {
    __syncthreads();
    if (thread < half) runs[thread].add(runs[thread + half]);
  }
  if (thread == 0) job.results[blockIdx.y * Glance::kCount + blockIdx.x] = runs[0];
}

}  // namespace

void glance(Queue queue, const Glances& job) {
  const OnDevice current(queue.device);
  launch(take_glances, dim3(Glance::kCount, job.count), Glance::kRuns, 0, stream_of(queue), job);
}

}  // namespace fastbev::detail::cuda
