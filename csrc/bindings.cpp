// The Python module. It knows addresses, sizes and stream handles, and nothing of torch, so one
// build serves every torch version. dcl_fast.exchange validates the tensors behind the addresses.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <memory>
#include <mutex>
#include <stdexcept>

#include "cpu/cpu.h"
#include "cuda/shape.h"
#include "watch.h"
#ifdef DCL_CUDA_ARCHITECTURES
#include "cuda/launch.h"
#endif

namespace py = pybind11;

namespace dcl {
namespace {

#ifndef DCL_CUDA_ARCHITECTURES
namespace gpu_absent {
constexpr const char* kReason = "this build of dcl_fast has no CUDA kernel";
std::string unavailable(int) { return kReason; }
int resident_blocks(const Job&, int) { throw std::runtime_error(kReason); }
void launch(const Job&, int, uintptr_t, int) { throw std::runtime_error(kReason); }
}  // namespace gpu_absent
namespace device = gpu_absent;
#define DCL_CUDA_ARCHITECTURES ""
#define DCL_CUDA_VERSION ""
#else
namespace device = gpu;
#endif

// Below this many bytes a thread, waking another thread costs more than it saves.
constexpr int64_t kBytesPerThread = 128 << 10;

// A plan bound to its device and memory.
class Kernel {
 public:
  // `cuda_device` is -1 for the CPU. The last three arguments tune; -1 takes the default.
  Kernel(int cuda_device, const std::string& instruction_set, Dtype dtype, Weighting weighting,
         bool weigh, int members, const std::vector<uintptr_t>& bases,
         const std::vector<uintptr_t>& previous, const std::vector<std::array<int64_t, 4>>& spans,
         int64_t item_bytes, int64_t lag_bytes, int blocks)
      : device_(cuda_device), blocks_(blocks) {
    if (members < 1) throw std::invalid_argument("a kernel needs a member");
    std::vector<Span> list;
    list.reserve(spans.size());
    for (const auto& span : spans) list.push_back({span[0], span[1], span[2], span[3]});
    job_.dtype = dtype, job_.weighting = weighting, job_.extrapolate = !previous.empty();
    if (device_ >= 0 && blocks_ < 1) blocks_ = device::resident_blocks(job_, device_);
    const Grain grain = device_ < 0 ? cpu::grain(members, item_bytes, !previous.empty())
                                    : gpu::grain(members, blocks_, item_bytes, lag_bytes);
    plan_ = std::make_unique<Plan>(dtype, weighting, weigh, members, bases, previous, list, grain);
    if (device_ < 0) worker_ = cpu::worker(instruction_set);
    max_threads_ = 1 + plan_->bytes() / kBytesPerThread;
  }

  size_t table_bytes() const { return plan().table_bytes(); }
  size_t workspace_bytes() const { return plan().workspace_bytes(); }

  // Writes the tables to `host`: the workspace itself, or memory that the caller copies to it.
  void bind(uintptr_t host, uintptr_t workspace, uintptr_t weights, uintptr_t alpha,
            uintptr_t moves, uintptr_t strides, uintptr_t round, double uniform_weight) {
    plan().write_tables(reinterpret_cast<char*>(host));
    job_ = plan().job(reinterpret_cast<char*>(workspace));
    plan_.reset();
    job_.weights = reinterpret_cast<void*>(weights);
    job_.alpha = reinterpret_cast<void*>(alpha);
    job_.moves = reinterpret_cast<void*>(moves);
    job_.strides = reinterpret_cast<void*>(strides);
    job_.round = reinterpret_cast<uint64_t*>(round);
    job_.uniform_weight = uniform_weight;
  }

  // `where` is the thread count on the CPU and the stream handle on a GPU.
  void run(Action action, double beta, uintptr_t betas, uintptr_t excluded, uint64_t seed,
           bool advance, uintptr_t sums, uintptr_t where) {
    if (plan_) throw std::logic_error("the kernel is not bound");
    Job job = job_;
    job.action = action;
    job.set_beta(beta);
    job.betas = reinterpret_cast<void*>(betas);
    job.excluded = reinterpret_cast<const bool*>(excluded);
    job.seed = seed;
    job.advance = advance;
    job.sums = reinterpret_cast<void*>(sums);
    if (device_ >= 0) return device::launch(job, device_, where, blocks_);
    const py::gil_scoped_release unlocked;
    const std::lock_guard<std::mutex> one_run_per_workspace(mutex_);
    cpu::run(job, worker_, static_cast<int>(lesser<int64_t>(where, max_threads_)));
  }

 private:
  const Plan& plan() const {
    if (!plan_) throw std::logic_error("the kernel is already bound");
    return *plan_;
  }

  int device_, blocks_;
  int64_t max_threads_;
  cpu::Worker worker_ = nullptr;
  std::unique_ptr<Plan> plan_;
  Job job_{};
  std::mutex mutex_;
};

}  // namespace
}  // namespace dcl

PYBIND11_MODULE(_C, module) {
  using namespace dcl;
  py::enum_<Dtype>(module, "Dtype")
      .value("float32", Dtype::float32)
      .value("float64", Dtype::float64)
      .value("bfloat16", Dtype::bfloat16)
      .value("float16", Dtype::float16);
  py::enum_<Weighting>(module, "Weighting")
      .value("layer", Weighting::layer)
      .value("element", Weighting::element)
      .value("uniform", Weighting::uniform);
  py::enum_<Action>(module, "Action")
      .value("none", Action::none)
      .value("blend", Action::blend)
      .value("consensus", Action::consensus)
      .value("share", Action::share)
      .value("adopt", Action::adopt);
  py::class_<Kernel>(module, "Kernel")
      .def(py::init<int, const std::string&, Dtype, Weighting, bool, int,
                    const std::vector<uintptr_t>&, const std::vector<uintptr_t>&,
                    const std::vector<std::array<int64_t, 4>>&, int64_t, int64_t, int>())
      .def_property_readonly("table_bytes", &Kernel::table_bytes)
      .def_property_readonly("workspace_bytes", &Kernel::workspace_bytes)
      .def("bind", &Kernel::bind)
      .def("run", &Kernel::run);
  py::class_<Watch>(module, "Watch")
      .def(py::init<const py::tuple&, const py::object&>())
      .def_property_readonly("can_describe", &Watch::can_describe)
      .def("add_module", &Watch::add_module)
      .def("add_tensor", &Watch::add_tensor)
      .def("unchanged", &Watch::unchanged)
      .def("tensors", &Watch::tensors);
  module.def("instruction_sets", &cpu::instruction_sets);
  module.def("cuda_unavailable", &device::unavailable);
  module.attr("cuda_architectures") = DCL_CUDA_ARCHITECTURES;
  module.attr("cuda_version") = DCL_CUDA_VERSION;
#ifdef _OPENMP
  module.attr("openmp") = true;
#else
  module.attr("openmp") = false;
#endif
}
