#include "tenfuse/device.hpp"

#include <algorithm>
#include <array>
#include <charconv>

#include "core/fail.hpp"

namespace tenfuse {
namespace {

constexpr std::array<std::string_view, 5> kTypeNames = {"cpu", "cuda", "webgpu", "metal", "custom"};

Device parse_device(std::string_view text) {
  const size_t colon = std::min(text.find(':'), text.size());
  const auto* type = std::ranges::find(kTypeNames, text.substr(0, colon));
  int index = 0;
  bool valid = type != kTypeNames.end();
  if (valid && colon < text.size()) {
    const char* last = text.data() + text.size();
    const auto [end, error] = std::from_chars(text.data() + colon + 1, last, index);
    valid = error == std::errc() && end == last;
  }
  if (!valid) {
    fail<InvalidArgument>("device", "unknown device \"", text,
                          "\"; use cpu, cuda[:N], webgpu[:N] or metal[:N]");
  }
  return {static_cast<DeviceType>(type - kTypeNames.begin()), index};
}

}  // namespace

Device::Device(DeviceType type, int index) : type_(type), index_(index) {
  if (index < 0) fail<InvalidArgument>("device", "the index is ", index, "; it must be 0 or more");
  if (is_cpu() && index != 0)
    fail<InvalidArgument>("device", "there is no cpu:", index, "; use cpu");
}

Device::Device(std::string_view text) : Device(parse_device(text)) {}

std::string to_string(Device device) {
  const std::string type(kTypeNames.at(static_cast<size_t>(device.type())));
  return device.is_cpu() ? type : type + ':' + std::to_string(device.index());
}

std::ostream& operator<<(std::ostream& stream, Device device) {
  return stream << to_string(device);
}

}  // namespace tenfuse
