#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "tenfuse/device.hpp"
#include "tenfuse/quant_format.hpp"

namespace tenfuse {

/// A backend's handle to memory, with the deleter that gives it back. On the CPU and on CUDA the
/// handle is the address.
using Buffer = std::shared_ptr<void>;

class Storage;

/// Quantized weights, one block after another.
struct Blocks {
  QuantFormat format{};
  std::shared_ptr<Storage> storage{};
  int64_t byte_offset = 0;
};

/// The memory behind a tensor and all its views.
class TENFUSE_API Storage : public std::enable_shared_from_this<Storage> {
 public:
  enum class Kind : uint8_t {
    Owned,     ///< Counted in `stats().peak_bytes`.
    Borrowed,  ///< Somebody else's memory.
    ReadOnly,  ///< Borrowed, and never written.
  };

  Storage(Device device, Buffer buffer, int64_t bytes, Kind kind = Kind::Owned);
  /// Stands for the `bytes` that the weights of `blocks` would take as a floating dtype. Views of
  /// it have offsets and strides as usual, but it is read-only, and has no memory of its own.
  Storage(Blocks blocks, int64_t bytes);
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;
  ~Storage();

  Device device() const { return device_; }
  /// Throws DTypeMismatch if it stands for blocks.
  void* handle() const {
    if (blocks() != nullptr) refuse_handle();
    return buffer_.get();
  }
  /// What it stands for, or null.
  const Blocks* blocks() const { return blocks_.get(); }
  int64_t bytes() const { return bytes_; }
  bool read_only() const { return kind_ == Kind::ReadOnly; }

  /// Counts writes in place, so that backward can tell that a saved tensor has changed.
  uint64_t version() const { return version_.load(std::memory_order_relaxed); }
  void mark_written() { version_.fetch_add(1, std::memory_order_relaxed); }

 private:
  [[noreturn]] static void refuse_handle();

  Buffer buffer_;
  std::unique_ptr<const Blocks> blocks_;
  int64_t bytes_;
  std::atomic<uint64_t> version_ = 0;
  Device device_;
  Kind kind_;
};

}  // namespace tenfuse
