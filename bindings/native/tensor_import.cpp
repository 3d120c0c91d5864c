#include "bindings/native/tensor_import.hpp"

#include <dlpack/dlpack.h>
#include <fmt/format.h>
#include <nanobind/stl/string.h>

#include <algorithm>
#include <cstring>

namespace roundel::python {
namespace {

#if DLPACK_MAJOR_VERSION == 1 && DLPACK_MINOR_VERSION >= 3
/// DLPack's C exchange table, which exports a tensor without making a capsule.
using ExchangeTable = DLPackExchangeAPI;
#else
/// The start of DLPack 1.3's DLPackExchangeAPI, for headers that lack it, such as Debian 12's.
struct ExchangeTable {
  struct {
    struct {
      std::uint32_t major;
      std::uint32_t minor;
    } version;
    void* prev_api;
  } header;
  void* managed_tensor_allocator;
  void* managed_tensor_from_py_object_no_sync;
  void* managed_tensor_to_py_object_no_sync;
  int (*dltensor_from_py_object_no_sync)(void* object, DLTensor* out);
};
#endif

const ExchangeTable* exchange_table_of(nb::handle type) {
  // The GIL guards this. Holding the types keeps their addresses from being reused.
  static auto* const known = new std::vector<std::pair<nb::object, const ExchangeTable*>>;
  for (const auto& [known_type, table] : *known) {
    if (known_type.is(type)) return table;
  }
  const ExchangeTable* table = nullptr;
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") != 0) {
    table = static_cast<ExchangeTable*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    if (table->header.version.major != 1 || table->dltensor_from_py_object_no_sync == nullptr) {
      table = nullptr;
    }
  }
  known->emplace_back(nb::borrow(type), table);
  return table;
}

std::string attribute_text(nb::handle object, const char* name) {
  return nb::str(nb::getattr(object, name, nb::str("(unknown)"))).c_str();
}

[[noreturn]] void refuse(nb::handle object) {
  throw UsageError(
      fmt::format("Roundel does not support a tensor of dtype {} on device {}. It must be in CPU "
                  "or CUDA memory, have this machine's byte order, and hold bool, 8- to 64-bit "
                  "integers, float16, bfloat16, float32, float64, complex64 or complex128",
                  attribute_text(object, "dtype"), attribute_text(object, "device")));
}

DType dtype_from(DLDataType given, nb::handle object) {
  const nb::dlpack::dtype dtype{given.code, given.bits, given.lanes};
  for (std::size_t index = 0; index < kDTypes.size(); ++index) {
    if (dlpack_type_of(static_cast<DType>(index)) == dtype) return static_cast<DType>(index);
  }
  refuse(object);
}

ImportedTensor describe(const DLTensor& tensor, nb::handle object) {
  // The exporter may be newer than our header, and use a value that the enumeration lacks.
  std::int32_t device = 0;
  std::memcpy(&device, &tensor.device.device_type, sizeof(device));
  const bool is_on_gpu = device == kDLCUDA;
  if (!is_on_gpu && device != kDLCPU && device != kDLCUDAHost) {
    throw UsageError(
        fmt::format("the tensor is on device {}, but Roundel supports only CPU and CUDA tensors; "
                    "move it to one of those",
                    attribute_text(object, "device")));
  }
  TensorView view{static_cast<std::byte*>(tensor.data) + tensor.byte_offset,
                  dtype_from(tensor.dtype, object),
                  {tensor.shape, tensor.shape + tensor.ndim},
                  {}};
  if (tensor.strides == nullptr) {
    view.strides = row_major_strides(view.shape);
  } else {
    view.strides.assign(tensor.strides, tensor.strides + tensor.ndim);
  }
  if (tensor.data == nullptr && count_of(view.shape) != 0) {
    throw UsageError("the tensor has no memory of its own; unwrap it to a plain tensor first");
  }
  return {std::move(view), is_on_gpu ? tensor.device.device_id : kHost};
}

ImportedTensor import_by_protocol(nb::handle object, Access access, Keepalive& keepalive) {
  nb::ndarray<nb::ro> array;
  nb::ndarray<> writable;
  if (access == Access::kWrite && nb::try_cast(object, writable, false)) {
    array = nb::ndarray<nb::ro>(writable);
  } else if (!nb::try_cast(object, array, false)) {
    refuse(object);
  } else if (access == Access::kWrite) {
    throw UsageError(
        "the buffer is read-only, so it cannot be changed in place; copy it, or for a "
        "collective use the form without the trailing underscore, which returns a new array");
  }
  keepalive.arrays.push_back(array);
  return describe({array.data_handle(),
                   {static_cast<DLDeviceType>(array.device_type()), array.device_id()},
                   static_cast<std::int32_t>(array.ndim()),
                   {array.dtype().code, array.dtype().bits, array.dtype().lanes},
                   const_cast<std::int64_t*>(array.shape_ptr()),
                   const_cast<std::int64_t*>(array.stride_ptr()),
                   array.byte_offset()},
                  object);
}

ImportedTensor import_with_dtype(const nb::tuple& pair, Access access, Keepalive& keepalive) {
  ImportedTensor tensor = import_by_protocol(pair[0], access, keepalive);
  const auto name = nb::cast<std::string>(pair[1]);
  const auto* match = std::find_if(kDTypes.begin(), kDTypes.end(), [&](const DTypeInfo& known) {
    return known.name == name && known.size == size_of(tensor.view.dtype);
  });
  if (match == kDTypes.end()) refuse(pair[0]);
  tensor.view.dtype = static_cast<DType>(match - kDTypes.begin());
  return tensor;
}

}  // namespace

nb::dlpack::dtype dlpack_type_of(DType dtype) {
  using Code = nb::dlpack::dtype_code;
  Code code = Code::Bool;
  switch (info(dtype).category) {
    case Category::kBool: break;
    case Category::kSigned: code = Code::Int; break;
    case Category::kUnsigned: code = Code::UInt; break;
    case Category::kFloat: code = dtype == DType::kBFloat16 ? Code::Bfloat : Code::Float; break;
    case Category::kComplex: code = Code::Complex; break;
  }
  return {static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(8 * size_of(dtype)), 1};
}

ImportedTensor import_tensor(nb::handle object, Access access, Keepalive& keepalive) {
  if (nb::isinstance<nb::tuple>(object)) {
    return import_with_dtype(nb::borrow<nb::tuple>(object), access, keepalive);
  }
  if (nb::isinstance<nb::list>(object) && nb::len(object) == 2) {
    const auto pair = nb::borrow<nb::list>(object);
    keepalive.objects.push_back(nb::borrow(pair[1]));
    object = pair[0];
  }
  const ExchangeTable* table = exchange_table_of(object.type());
  if (table == nullptr) return import_by_protocol(object, access, keepalive);

  DLTensor tensor{};  // NOLINT(bugprone-invalid-enum-default-initialization): filled in next
  if (table->dltensor_from_py_object_no_sync(object.ptr(), &tensor) != 0) {
    const nb::python_error error;
    const std::string reason = nb::str(error.value()).c_str();
    throw UsageError("Roundel does not support this tensor: " +
                     reason.substr(0, reason.find('\n')));
  }
  keepalive.objects.push_back(nb::borrow(object));
  return describe(tensor, object);
}

TensorView import_on(int device, nb::handle object, Keepalive& keepalive) {
  ImportedTensor tensor = import_tensor(object, Access::kWrite, keepalive);
  if (tensor.device != device)
    throw UsageError("the output is not on the device of the input; move them to the same device");
  return std::move(tensor.view);
}

}  // namespace roundel::python
