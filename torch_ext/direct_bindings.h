// Direct bindings: calls from Python into the dispatcher that bypass torch.ops.
//
// A direct binding accepts only exact types, which need no coercion and cannot override anything.
// Other arguments fall back to torch.ops, which handles __torch_function__ and type errors.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <optional>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <vector>

namespace torchlot {
namespace exact_type {

// Each `try_convert` returns whether `object` has the exact type, and if so stores it in `value`.

inline bool try_convert(PyObject* object, at::Tensor& value) {
  if (!THPVariable_CheckExact(object)) {
    return false;
  }
  value = THPVariable_Unpack(object);
  return true;
}

inline bool try_convert(PyObject* object, std::vector<at::Tensor>& values) {
  if (!PyList_CheckExact(object) && !PyTuple_CheckExact(object)) {
    return false;
  }
  values.resize(PySequence_Fast_GET_SIZE(object));
  for (PyObject** item = PySequence_Fast_ITEMS(object); at::Tensor& value : values) {
    if (!try_convert(*item++, value)) {
      return false;
    }
  }
  return true;
}

inline bool try_convert(PyObject* object, int64_t& value) {
  if (!PyLong_CheckExact(object)) {
    return false;
  }
  int overflow = 0;
  value = PyLong_AsLongLongAndOverflow(object, &overflow);
  return overflow == 0;
}

template <typename Number>
  requires std::is_same_v<Number, double> || std::is_same_v<Number, at::Scalar>
bool try_convert(PyObject* object, Number& value) {
  if (PyFloat_CheckExact(object)) {
    value = PyFloat_AS_DOUBLE(object);
    return true;
  }
  int64_t integer = 0;
  const bool is_integer = try_convert(object, integer);
  value = static_cast<Number>(integer);
  return is_integer;
}

inline bool try_convert(PyObject* object, std::string_view& value) {
  if (!PyUnicode_CheckExact(object) || !PyUnicode_IS_ASCII(object)) {
    return false;
  }
  value = pybind11::handle(object).cast<std::string_view>();
  return true;
}

inline bool try_convert(PyObject* object, at::ScalarType& value) {
  if (!THPDtype_Check(object)) {
    return false;
  }
  value = reinterpret_cast<THPDtype*>(object)->scalar_type;
  return true;
}

template <typename Value>
bool try_convert(PyObject* object, std::optional<Value>& value) {
  return object == Py_None || try_convert(object, value.emplace());
}

template <typename Parameter>
using Stored = std::conditional_t<std::is_same_v<Parameter, at::TensorList>,
                                  std::vector<at::Tensor>, std::remove_cvref_t<Parameter>>;

template <typename Parameter>
using Handle = pybind11::handle;

}  // namespace exact_type

// Wraps `op`. The wrapper returns its result, True if it returns void, or None if it was not
// called.
template <typename Result, typename... Parameters>
auto make_direct_binding(Result (*op)(Parameters...)) {
  using OptionalResult = std::optional<std::conditional_t<std::is_void_v<Result>, bool, Result>>;
  return [op](exact_type::Handle<Parameters>... object) -> OptionalResult {
    std::tuple<exact_type::Stored<Parameters>...> values;
    const auto try_convert_all = [&](auto&... value) {
      return (exact_type::try_convert(object.ptr(), value) && ...);
    };
    if (at::impl::torch_function_mode_enabled() || !std::apply(try_convert_all, values)) {
      return {};
    }
    const pybind11::gil_scoped_release release_gil;
    if constexpr (std::is_void_v<Result>) {
      std::apply(op, values);
      return true;
    } else {
      return std::apply(op, values);
    }
  };
}

}  // namespace torchlot
