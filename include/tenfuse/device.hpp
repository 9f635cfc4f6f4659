#pragma once

#include <compare>
#include <cstdint>
#include <iosfwd>
#include <string>
#include <string_view>

#include "tenfuse/export.hpp"

namespace tenfuse {

/// `Custom` is for backends that a program registers itself.
enum class DeviceType : uint8_t { Cpu, Cuda, WebGpu, Metal, Custom };

/// Where a tensor lives: "cpu", "cuda[:N]", "webgpu[:N]", "metal[:N]" or "custom[:N]".
class TENFUSE_API Device {
 public:
  constexpr Device() = default;
  Device(DeviceType type, int index = 0);
  /// Throws InvalidArgument for a name of no such form.
  Device(std::string_view text);
  Device(const char* text) : Device(std::string_view(text)) {}
  Device(const std::string& text) : Device(std::string_view(text)) {}

  constexpr DeviceType type() const { return type_; }
  constexpr int index() const { return index_; }
  constexpr bool is_cpu() const { return type_ == DeviceType::Cpu; }

  auto operator<=>(const Device&) const = default;

 private:
  DeviceType type_ = DeviceType::Cpu;
  int index_ = 0;
};

/// "cpu", "cuda:0", ...
TENFUSE_API std::string to_string(Device device);
TENFUSE_API std::ostream& operator<<(std::ostream& stream, Device device);

}  // namespace tenfuse
