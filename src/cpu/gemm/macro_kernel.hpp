#pragma once

#include "cpu/gemm/loader.hpp"
#include "cpu/gemm/select.hpp"
#include "cpu/interpreter.hpp"

namespace tenfuse::cpu {

/// One plane of a GEMM, in the orientation of its Method.
struct Operands {
  Matrix a{};
  Matrix b{};
  /// In the place of whichever of the two is loaded.
  LoadedMatrix loaded{};
  /// All of B as `pack_whole_b` leaves it, or null.
  const std::byte* packed_b = nullptr;
  /// Whether the scratch memory holds this cell's B already: see `Blocking::keeps_b`.
  bool has_b = false;
  /// Where finished sums go: through `epilogue` if it is not null, else into the dense rows of
  /// `result`.
  Interpreter* epilogue = nullptr;
  Matrix result{};
};

int64_t whole_b_bytes(const Method& method);
void pack_whole_b(const Method& method, const Matrix& b, std::byte* target);

/// The loops around a micro-kernel: one cell of the output, over one split of k, on one thread.
///
/// For each block of k, B is packed a block of columns at a time, and the rows of A pass over it a
/// strip at a time. Sums wait in scratch memory between blocks of k, because an output may also be
/// an input of the epilogue. After the last block, each strip goes to the epilogue at once.
class MacroKernel {
 public:
  static int64_t scratch_bytes(const Method& method, const Blocking& blocking);

  MacroKernel(const Method& method, const Blocking& blocking, const Operands& operands,
              std::byte* scratch);
  MacroKernel(const MacroKernel&) = delete;
  MacroKernel& operator=(const MacroKernel&) = delete;
  ~MacroKernel();

  void run(const Region& cell, int64_t split);

 private:
  /// Panels of B, from the first column of a block.
  struct Panels {
    const std::byte* data;
    int64_t panel_step;
    int64_t row_step;
  };

  /// Rows along k that the kernel is yet to fetch into the cache.
  struct Coming {
    const std::byte* data = nullptr;
    int64_t row_step = 0;
    int64_t column_step = 0;
    int64_t count = 0;

    /// By field, since a copy of a whole matrix that has just been written waits for all earlier
    /// stores, the last tile's among them.
    static Coming of(const Matrix& rows, int64_t count) {
      return {rows.data, rows.row_step, rows.column_step, count};
    }
  };

  void multiply_block(const Region& block, const Region& cell);
  Panels panels_of_b(const Region& block);
  void aim_at_a(const Region& panel, const Region& cell);
  Matrix next_panel_of_a(const Region& panel, const Region& cell) const;
  void plan_prefetch(const Region& block, const Region& cell);
  void aim_prefetch();
  void multiply_tiles(const Region& tiles, const Region& strip);
  void finish_strip(const Region& strip) const;
  void finish_tile(TileKernel multiply, const Region& tile, const Region& strip);

  const Method& method_;
  const Blocking& blocking_;
  const MicroKernel& kernel_;
  const Operands& operands_;
  std::byte* packed_b_;
  Matrix packed_a_;
  Matrix strip_;
  std::byte* partial_sums_;
  std::byte* staged_b_;
  int64_t partial_step_;

  /// Where the split of k begins, and its current block.
  int64_t begin_ = 0;
  int64_t first_k_ = 0;
  int64_t depth_ = 0;
  bool is_first_ = false;
  bool is_last_ = false;
  /// Tiles come in the same order for every block of k, so their sums lie one after another.
  std::byte* next_partial_ = nullptr;
  int64_t panel_step_ = 0;
  std::byte* next_panels_ = nullptr;
  Coming coming_a_, coming_b_;
  /// The tiles that are left of this block, and have none of A to fetch.
  int64_t spare_tiles_ = 0;
  Tile tile_{};
};

}  // namespace tenfuse::cpu
