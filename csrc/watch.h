// Notices when modules and tensors have changed since a plan was made from them.
//
// This runs at every exchange, over every tensor of every member. At large K those objects have all
// left the cache, so it makes one pass and prefetches.
//
// It owns none of them. Each is either kept alive by the caller, or is in a table of a module that
// was added before it, and so is known to be alive by the time it is read.
#pragma once

#include <pybind11/pybind11.h>

#include <vector>

namespace dcl {

class Watch {
 public:
  // `tables` names the dicts in a module that are watched. `dlpack` is the tensors' DLPack exchange
  // table, or None.
  Watch(const pybind11::tuple& tables, const pybind11::object& dlpack);

  bool can_describe() const { return describe_; }

  void add_module(const pybind11::object& module);

  // Watches `getter(tensor)` for each of `getters`, and if it is `described`, all that DLPack says
  // of its memory. `core` is the address of its C++ object.
  void add_tensor(const pybind11::object& tensor, const pybind11::tuple& getters, bool described,
                  uintptr_t core);

  bool unchanged() const;

  // The first `count` tensors. Only right after unchanged() has held.
  pybind11::list tensors(size_t count) const;

 private:
  // `hints` are addresses that a reading touches. They are only prefetched, so may be wrong.
  struct Module {
    PyObject* object;
    const void* hints[6];
  };
  struct Tensor {
    PyObject* object;
    pybind11::object getters;
    bool described;
    const char* hints[4];
  };
  struct Description;

  // These pass numbers to take() until that returns false, and say whether they came to the end.
  template <class Take>
  bool read(const Module& module, Take take) const;
  template <class Take>
  bool read(const Tensor& tensor, Take take) const;

  pybind11::tuple tables_;
  int (*describe_)(PyObject*, Description*) = nullptr;
  std::vector<Module> modules_;
  std::vector<Tensor> tensors_;
  std::vector<int64_t> of_modules_, of_tensors_;  // the numbers, end to end
};

}  // namespace dcl
