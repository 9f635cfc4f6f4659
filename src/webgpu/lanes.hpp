#pragma once

#include <algorithm>
#include <bit>

#include "core/arithmetic.hpp"
#include "webgpu/hardware.hpp"
#include "webgpu/launch.hpp"

namespace tenfuse::webgpu {

/// The threads of one workgroup that share a chunk of a row; see lanes.wgsl.
struct Lanes {
  static constexpr int kThreadBits = std::countr_zero(unsigned{kWorkgroupThreads});

  int lane_bits = 0;
  /// Neighbouring threads take neighbouring rows, because those are closer in memory.
  bool across_rows = false;

  /// Takes a lane for each `lane_elements` of a row, as far as there is room.
  void fit(int64_t extent, int64_t lane_elements) {
    lane_bits = std::min<int>(across_rows ? kThreadBits - 5 : kThreadBits,
                              std::bit_width<uint64_t>((extent - 1) / lane_elements));
  }

  /// Gives each place of the launch's grid its lanes.
  void share_out(Launch& launch) const {
    const int64_t items = launch.grid.numel();
    launch.workgroups = ceil_div(items, kWorkgroupThreads >> lane_bits);
    launch.settings.push_back({"threads", kWorkgroupThreads});
    launch.arguments.insert(launch.arguments.end(),
                            {{"items", items},
                             {"lane_bits", lane_bits},
                             {"lane_shift", across_rows ? kThreadBits - lane_bits : 0}});
  }
};

}  // namespace tenfuse::webgpu
