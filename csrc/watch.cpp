#include "watch.h"

#include <stdexcept>

namespace py = pybind11;

namespace dcl {

// DLPack 1.x's DLTensor.
struct Watch::Description {
  void* data;
  int32_t device_type, device, dimensions;
  uint32_t dtype;
  const int64_t *shape, *strides;
  uint64_t offset;
};

namespace {

constexpr size_t kAhead = 8;

int64_t address(const void* object) { return reinterpret_cast<intptr_t>(object); }

// A getter gives an int, a tuple of ints, or a singleton such as a dtype.
int64_t number(PyObject* value) {
  return PyLong_CheckExact(value) ? PyLong_AsUnsignedLongLongMask(value) : address(value);
}

py::object owned(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

const void* entries_of(const py::handle& dict) {
  const auto* inside = reinterpret_cast<PyDictObject*>(dict.ptr());
  return inside->ma_values ? static_cast<const void*>(inside->ma_values) : inside->ma_keys;
}

auto appending(std::vector<int64_t>& numbers) {
  return [&numbers](int64_t number) { return numbers.push_back(number), true; };
}

}  // namespace

Watch::Watch(const py::tuple& tables, const py::object& dlpack) : tables_(tables) {
  if (tables.size() != 2) throw std::invalid_argument("a module has two tables");
  if (!PyCapsule_IsValid(dlpack.ptr(), "dlpack_exchange_api")) return;
  struct ExchangeTable {
    uint32_t major, minor;
    void *earlier, *allocate, *export_owned, *import_owned;
    decltype(describe_) describe;
  };
  const auto* table = dlpack.cast<py::capsule>().get_pointer<const ExchangeTable>();
  describe_ = table->major == 1 ? table->describe : nullptr;
}

template <class Take>
bool Watch::read(const Module& module, Take take) const {
  if (!take(address(Py_TYPE(module.object)))) return false;
  const py::object attributes = owned(PyObject_GenericGetDict(module.object, nullptr));
  for (const py::handle name : tables_) {
    PyObject *table = PyDict_GetItemWithError(attributes.ptr(), name.ptr()), *key, *value;
    if (!table || !PyDict_Check(table) || !take(PyDict_GET_SIZE(table))) return false;
    for (Py_ssize_t at = 0; PyDict_GET_SIZE(table) && PyDict_Next(table, &at, &key, &value);) {
      if (!take(address(key)) || !take(address(value))) return false;
    }
  }
  return true;
}

template <class Take>
bool Watch::read(const Tensor& tensor, Take take) const {
  if (!take(address(Py_TYPE(tensor.object)))) return false;
  if (Description is; tensor.described) {
    if (describe_(tensor.object, &is)) return PyErr_Clear(), false;
    if (!take(address(is.data) + is.offset) || !take(is.dimensions + (int64_t{is.dtype} << 16)) ||
        !take(is.device + (int64_t{is.device_type} << 32))) {
      return false;
    }
    for (int i = 0; i < is.dimensions; ++i) {
      if (!take(is.shape[i]) || !take(is.strides[i])) return false;
    }
  }
  for (const py::handle getter : py::reinterpret_borrow<py::tuple>(tensor.getters)) {
    const py::object held = owned(PyObject_CallOneArg(getter.ptr(), tensor.object));
    PyObject* value = held.ptr();
    const bool many = PyTuple_Check(value);
    if (!take(many ? PyTuple_GET_SIZE(value) : number(value))) return false;
    for (Py_ssize_t i = 0; many && i < PyTuple_GET_SIZE(value); ++i) {
      if (!take(number(PyTuple_GET_ITEM(value, i)))) return false;
    }
  }
  return true;
}

void Watch::add_module(const py::object& module) {
  const py::dict all = module.attr("__dict__"), first = all[tables_[0]], second = all[tables_[1]];
  modules_.push_back({module.ptr(),
                      {all.ptr(), entries_of(all), first.ptr(), entries_of(first), second.ptr(),
                       entries_of(second)}});
  if (!read(modules_.back(), appending(of_modules_))) throw py::type_error("a table is no dict");
}

void Watch::add_tensor(const py::object& tensor, const py::tuple& getters, bool described,
                       uintptr_t core) {
  // The core's first words point at its storage, its autograd state and its version counter.
  const auto* words = reinterpret_cast<const char* const*>(core);
  tensors_.push_back({tensor.ptr(),
                      getters,
                      described,
                      {reinterpret_cast<const char*>(core), words[2], words[3], words[5]}});
  if ((described && !describe_) || !read(tensors_.back(), appending(of_tensors_))) {
    throw py::type_error("DLPack cannot describe a tensor");
  }
}

bool Watch::unchanged() const {
  const int64_t* expected = of_modules_.data();
  const auto matches = [&](int64_t number) { return *expected++ == number; };
  for (size_t i = 0; i < modules_.size(); ++i) {
    if (i + kAhead < modules_.size()) {
      const Module& next = modules_[i + kAhead];
      for (const int at : {-32, 8}) __builtin_prefetch(reinterpret_cast<char*>(next.object) + at);
      for (const int at : {128, 192, 256, 320})
        __builtin_prefetch(static_cast<const char*>(next.hints[1]) + at);
      for (const void* hint : next.hints) {
        for (const int at : {0, 64}) __builtin_prefetch(static_cast<const char*>(hint) + at);
      }
    }
    if (!read(modules_[i], matches)) return false;
  }
  expected = of_tensors_.data();
  for (size_t i = 0; i < tensors_.size(); ++i) {
    if (i + kAhead < tensors_.size()) {
      const Tensor& next = tensors_[i + kAhead];
      for (const int at : {0, 24}) __builtin_prefetch(reinterpret_cast<char*>(next.object) + at);
      for (const int at : {0, 64, 128, 176}) __builtin_prefetch(next.hints[0] + at);
      for (const int at : {0, 64}) __builtin_prefetch(next.hints[1] + at);
      for (const int at : {0, 64, 128}) __builtin_prefetch(next.hints[2] + at);
      __builtin_prefetch(next.hints[3] + 16);
    }
    if (!read(tensors_[i], matches)) return false;
  }
  return true;
}

py::list Watch::tensors(size_t count) const {
  py::list found(count);
  for (size_t i = 0; i < count; ++i) found[i] = py::handle(tensors_.at(i).object);
  return found;
}

}  // namespace dcl
