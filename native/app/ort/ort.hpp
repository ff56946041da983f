// ONNX Runtime's C API, with exceptions and owners.
#pragma once

#include <onnxruntime_c_api.h>

#include <memory>
#include <stdexcept>
#include <string>

#include "networks.hpp"

static_assert(ORT_API_VERSION >= 16, "sharing a CUDA stream needs ONNX Runtime 1.16");

namespace fastbev::app {

inline const OrtApi& ort() {
  static const OrtApi* const api = OrtGetApiBase()->GetApi(ORT_API_VERSION);
  if (api == nullptr) {
    throw std::runtime_error("ONNX Runtime " + onnxruntime_version() +
                             " is older than the one that this program was built with");
  }
  return *api;
}

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

inline void ort_check(OrtStatus* status) {
  const Owned<OrtStatus> owned(status, ort().ReleaseStatus);
  if (status != nullptr) throw std::runtime_error(ort().GetErrorMessage(status));
}

template <class T, class Create, class... Values>
Owned<T> created(void (*release)(T*), Create create, Values... values) {
  T* made = nullptr;
  ort_check(create(values..., &made));
  return {made, release};
}

}  // namespace fastbev::app
