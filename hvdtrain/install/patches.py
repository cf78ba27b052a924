"""What is changed in Horovod's source before it is built. Each patch is (file, text, replacement)."""

Patch = tuple[str, str, str]

TO_COMPILE: list[Patch] = [
    # torch's headers need C++20.
    ("CMakeLists.txt", "CMAKE_CXX_STANDARD 14", "CMAKE_CXX_STANDARD 20"),
    ("horovod/torch/CMakeLists.txt", "CMAKE_CXX_STANDARD 14", "CMAKE_CXX_STANDARD 20"),
    ("horovod/common/ops/cuda/CMakeLists.txt", "CMAKE_CUDA_STANDARD 11", "CMAKE_CUDA_STANDARD 17"),
    # From GCC 13 on, other standard headers no longer bring these in.
    ("CMakeLists.txt", "-pthread -fPIC -Wall", "-pthread -fPIC -w -include cstdint -include stdexcept"),
    # Debug information only slows the build.
    ("CMakeLists.txt", '"-O2" "-O3" CMAKE_CXX_FLAGS', '"-O2 -g" "-O3" CMAKE_CXX_FLAGS'),
    # Python 3.12 has no distutils.
    (
        "horovod/torch/CMakeLists.txt",
        "from distutils.sysconfig import get_python_inc; print(get_python_inc())",
        "import sysconfig; print(sysconfig.get_path('include'))",
    ),
    # CMake 4 refuses projects that claim to work with CMake 2.
    ("third_party/gloo/CMakeLists.txt", "VERSION 2.8.12", "VERSION 3.5"),
]

TO_MEND: list[Patch] = [
    # Gloo's data would go to whatever the host's name resolves to, and not by HOROVOD_GLOO_IFACE.
    (
        "horovod/common/gloo/gloo_context.cc",
        "  }\n\n  attr device_attr;\n  device_attr.iface = gloo_iface_;",
        "  }\n\n  attr device_attr;\n  device_attr.iface = global_context.gloo_iface_;",
    ),
    # Nodes and containers that have only the driver lack the unversioned name.
    ("horovod/torch/cuda_util.cc", 'dlopen("libcuda.so"', 'dlopen("libcuda.so.1"'),
    # A timeline makes the host wait for each gradient. Let it do so only while it records.
    ("horovod/common/timeline.h", "return initialized_.fetch_and(1);", "return initialized_ && writer_.active();"),
    ("horovod/common/timeline.cc", "  if (Initialized()) {", "  if (initialized_) {"),
]

# Gloo's ring takes 2(N - 1) hops however small the message. Halving and doubling takes 2 log N.
_HALVING = "opts.setAlgorithm(gloo::AllreduceOptions::Algorithm::BCUBE);"
FEWER_HOPS: list[Patch] = [
    ("horovod/common/gloo/gloo_controller.cc", "gloo::allreduce(opts);", f"{_HALVING} gloo::allreduce(opts);"),
    (
        "horovod/common/ops/gloo_operations.cc",
        "gloo::allreduce(opts);",
        f"if (num_elements * sizeof(T) <= 65536) {_HALVING}\n  gloo::allreduce(opts);",
    ),
]

# Horovod's thread meets the other ranks' every millisecond, which costs a twelfth of a core and delays each
# collective. With HOROVOD_IDLE_MS set, it sleeps for up to that long, and wakes as soon as it is given work.
_WAIT_FOR_WORK = """
  std::condition_variable woken_;
  bool has_news_ = false;
  void WaitForWork(std::chrono::nanoseconds while_pending, std::chrono::nanoseconds while_idle) {
    std::unique_lock<std::mutex> lock(mutex_);
    woken_.wait_for(lock, tensor_table_.empty() ? while_idle : while_pending, [this] { return has_news_; });
    has_news_ = false;
  }
"""
_SLEEP_UNTIL_WORK = """
  static const char* idle_ms = std::getenv("HOROVOD_IDLE_MS");
  if (idle_ms) {
    state.process_set_table.Get(0).tensor_queue.WaitForWork(sleep_duration, std::chrono::milliseconds(atoi(idle_ms)));
  } else
"""
# A rank may now wait long for one that sleeps, and a blocking MPI call would spin meanwhile.
_MEET_WITHOUT_SPINNING = """
  static const bool others_may_sleep = std::getenv("HOROVOD_IDLE_MS");
  if (others_may_sleep) {
    MPI_Request request;
    int done = 0;
    auto began = std::chrono::steady_clock::now();
    int code = MPI_Iallreduce(MPI_IN_PLACE, bitvector.data(), count, MPI_LONG_LONG_INT, MPI_BAND, mpi_ctx_.mpi_comm,
                              &request);
    while (code == MPI_SUCCESS && (code = MPI_Test(&request, &done, MPI_STATUS_IGNORE)) == MPI_SUCCESS && !done) {
      std::chrono::nanoseconds waited = std::chrono::steady_clock::now() - began;
      if (waited.count() > 100000) {
        std::this_thread::sleep_for(std::min(waited / 16, std::chrono::nanoseconds(500000)));
      }
    }
    if (code != MPI_SUCCESS) {
      throw std::runtime_error("MPI_Iallreduce failed, see MPI output for details.");
    }
    return;
  }
"""
_MEETING = (
    "MPIController::CrossRankBitwiseAnd(std::vector<long long>& bitvector,\n"
    "                                        int count) {"
)
_SLEEP = "  if (sleep_duration > std::chrono::steady_clock::duration::zero()) {"
_QUEUED = "  return Status::OK();"
SLEEP_WHEN_IDLE: list[Patch] = [
    ("horovod/common/tensor_queue.h", "#include <mutex>", "#include <condition_variable>\n#include <mutex>"),
    ("horovod/common/tensor_queue.h", "\nprotected:", f"{_WAIT_FOR_WORK}\nprotected:"),
    ("horovod/common/tensor_queue.cc", _QUEUED, f"  has_news_ = true;\n  woken_.notify_one();\n{_QUEUED}"),
    ("horovod/common/operations.cc", _SLEEP, _SLEEP_UNTIL_WORK + _SLEEP),
    ("horovod/common/mpi/mpi_controller.cc", "#include <numeric>", "#include <numeric>\n#include <thread>"),
    ("horovod/common/mpi/mpi_controller.cc", _MEETING, _MEETING + _MEET_WITHOUT_SPINNING),
]

# A CUDA build of torch, beside any toolkit at all, would otherwise force a CUDA build of Horovod.
WITHOUT_CUDA: list[Patch] = [
    ("CMakeLists.txt", "\nif(CMAKE_CUDA_COMPILER)", "\nif(FALSE)"),
    ("cmake/Modules/FindPytorch.cmake", 'string(TOUPPER "${Pytorch_CUDA}" Pytorch_CUDA)', "set(Pytorch_CUDA FALSE)"),
]


def patches(with_cuda: bool) -> list[Patch]:
    return [*TO_COMPILE, *TO_MEND, *FEWER_HOPS, *SLEEP_WHEN_IDLE, *([] if with_cuda else WITHOUT_CUDA)]
