// What the install has, and CUDA memory for callers without torch.
#include <nanobind/stl/string.h>

#include "convert.hpp"

namespace {

struct Memory : Owned<void, fastbev_cuda_free> {
  Memory(int device, size_t size, bool pinned) {
    call(fastbev_cuda_allocate, device, size, pinned, &handle);
  }
};

struct Stream : Owned<void, fastbev_stream_destroy> {
  explicit Stream(int device) : device(device) { call(fastbev_stream_create, device, &handle); }
  int device;
};

}  // namespace

void bind_devices(nb::module_& module) {
  module.def("version", fastbev_version);
  module.def("cpu_kernels", fastbev_cpu_kernels);
  module.def("cpu_threads", fastbev_cpu_threads);
  module.def("cuda_architectures", fastbev_cuda_architectures);
  module.def("cuda_devices", [] {
    int32_t count = 0;
    call(fastbev_cuda_device_count, &count);
    nb::list devices;
    for (int32_t device = 0; device < count; ++device) {
      fastbev_device_info info{};
      call(fastbev_cuda_device_info, device, &info);
      devices.append(nb::make_tuple(std::string(info.name), info.compute_capability,
                                    info.multiprocessors, info.memory_bytes, info.l2_bytes));
    }
    return devices;
  });
  module.def("copy_kernel", [](fastbev_tensor from, fastbev_tensor to, uintptr_t stream) {
    call(fastbev_copy_kernel, &from, &to, pointer(stream));
  });

  nb::class_<Memory>(module, "Memory")
      .def(nb::init<int, size_t, bool>())
      .def_prop_ro("address", [](const Memory& memory) { return uintptr_t(memory.handle); });

  nb::class_<Stream>(module, "Stream")
      .def(nb::init<int>())
      .def_prop_ro("address", [](const Stream& stream) { return uintptr_t(stream.handle); })
      .def("copy",
           [](const Stream& stream, const Memory& to, const Memory& from, size_t size) {
             call(fastbev_cuda_copy, stream.device, to.handle, from.handle, size, stream.handle);
           })
      .def("synchronize", [](const Stream& stream) {
        call(fastbev_stream_synchronize, stream.device, stream.handle);
      });
}
