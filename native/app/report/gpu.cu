#include <cuda_runtime.h>

#include <stdexcept>

#include "report/gpu.hpp"

namespace fastbev::app::gpu {
namespace {

// With a limit, a host that waits for the stream before it opens the gate is only delayed.
constexpr long long kLongestWaitCycles = 1 << 23;

__global__ void wait_for_ticket(const volatile uint32_t* word, uint32_t ticket) {
  const long long start = clock64();
  while (static_cast<int32_t>(*word - ticket) < 0 && clock64() - start < kLongestWaitCycles) {
  }
}

void require(cudaError_t result) {
  if (result == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA failed: ") + cudaGetErrorString(result));
}

// A failure would otherwise stay behind, for the next launch to find.
bool worked(cudaError_t result) {
  if (result != cudaSuccess) cudaGetLastError();
  return result == cudaSuccess;
}

std::string dotted(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

}  // namespace

void queue_wait(int32_t device, void* stream, const uint32_t* word, uint32_t ticket) {
  require(cudaSetDevice(device));
  wait_for_ticket<<<1, 1, 0, static_cast<cudaStream_t>(stream)>>>(word, ticket);
  require(cudaGetLastError());
}

void queue_clear(int32_t device, void* stream, void* memory, size_t size) {
  require(cudaSetDevice(device));
  require(cudaMemsetAsync(memory, 1, size, static_cast<cudaStream_t>(stream)));
}

std::optional<double> used_bytes(int32_t device) {
  size_t free = 0, total = 0;
  if (!worked(cudaSetDevice(device)) || !worked(cudaMemGetInfo(&free, &total))) return std::nullopt;
  return static_cast<double>(total - free);
}

std::string bus_id(int32_t device) {
  char text[32] = "";
  return worked(cudaDeviceGetPCIBusId(text, sizeof text, device)) ? text : "";
}

std::string versions() {
  int driver = 0;
  if (!worked(cudaDriverGetVersion(&driver)) || driver == 0) return "";
  return "built with " + dotted(CUDART_VERSION) + "; the driver supports " + dotted(driver);
}

}  // namespace fastbev::app::gpu
