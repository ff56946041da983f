// An INT8 graph in the form that ONNX Runtime's CPU provider runs quickly. Python and fastbev_app
// share it; it is no part of libfastbev.
#pragma once

#include <string>
#include <string_view>

namespace fastbev {

// Q/DQ convolutions become ONNX Runtime's integer operators, with their channels last, and float16
// becomes float32. Any other graph is given back as it is. The session must leave the remaining
// Q/DQ pairs alone: its own fusions saturate on x86 without VNNI.
std::string with_integer_kernels(std::string_view onnx);

}  // namespace fastbev
