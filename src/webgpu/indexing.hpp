#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "webgpu/runner.hpp"

namespace tenfuse::webgpu {

/// The ops that take indices, and the record in which their kernels leave a bad one.
class Indexer {
 public:
  /// Whole words: see `report` in fault.wgsl.
  static constexpr int64_t kRecordBytes = 24;

  /// `record` is new memory, which WebGPU zeroes.
  Indexer(Runner& runner, Queue& queue, Device device, Buffer record);

  void select(const IndexSelectDesc& desc);
  void add(const IndexAddDesc& desc);
  /// Throws IndexOutOfRange, once, if a kernel has met a bad index. Waits only if one has run since
  /// the last call.
  void check();
  /// Gives the kernel `report`, as its last file. Call `expect_faults` once it is queued.
  void add_fault_record(Launch& launch, const char* op);
  void expect_faults() { has_run_ = true; }

 private:
  /// `box` is a part of [outer, indices, inner, the table's rows].
  Launch describe(const char* op, const View& table, const View& indices, const View& selected,
                  const Box& box);
  void add_batch(const IndexAddDesc& desc, bool sorts);
  int64_t op_number(const char* op);

  Runner& runner_;
  Queue& queue_;
  Storage record_;
  std::atomic<bool> has_run_ = false;
  std::mutex mutex_;
  std::vector<const char*> ops_;
};

}  // namespace tenfuse::webgpu
