#include "distributed/transport.hpp"

#include <mpi.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <string>

#include "tenfuse/error.hpp"

namespace tenfuse::distributed {
namespace {

void check(int status) {
  if (status == MPI_SUCCESS) return;
  std::string text(MPI_MAX_ERROR_STRING, ' ');
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  throw BackendUnavailable("distributed: " + text.substr(0, length));
}

/// MPI counts in an int.
template <class Send>
void in_pieces(void* data, int64_t count, int64_t size, const Send& send) {
  constexpr int64_t kMost = int64_t{1} << 27;
  for (int64_t first = 0; first < count; first += kMost) {
    check(send(static_cast<char*>(data) + first * size,
               static_cast<int>(std::min(kMost, count - first))));
  }
}

/// MPI_MAX and MPI_MIN may lose a NaN.
template <class Better>
void keep_extreme(void* given, void* kept, int* count, MPI_Datatype* type) {
  const auto fold = [&]<class T>(T /*type*/) {
    const auto* from = static_cast<const T*>(given);
    auto* into = static_cast<T*>(kept);
    for (int i = 0; i < *count; ++i) {
      if (std::isnan(from[i]) || Better()(from[i], into[i])) into[i] = from[i];
    }
  };
  *type == MPI_FLOAT ? fold(0.F) : fold(0.0);
}

class Mpi final : public Transport {
 public:
  Mpi() {
    if (!is_open()) throw BackendUnavailable("distributed: the program has finalized MPI");
    check(MPI_Initialized(&borrowed_));
    int level = 0;
    if (borrowed_ == 0) check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &level));
    check(MPI_Comm_dup(MPI_COMM_WORLD, &world_));
    check(MPI_Comm_set_errhandler(world_, MPI_ERRORS_RETURN));
    check(MPI_Op_create(keep_extreme<std::greater<>>, 1, &float_max_));
    check(MPI_Op_create(keep_extreme<std::less<>>, 1, &float_min_));

    int rank = 0;
    int local_rank = 0;
    int size = 0;
    MPI_Comm machine = MPI_COMM_NULL;
    check(MPI_Comm_rank(world_, &rank));
    check(MPI_Comm_size(world_, &size));
    check(MPI_Comm_split_type(world_, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &machine));
    check(MPI_Comm_rank(machine, &local_rank));
    check(MPI_Comm_free(&machine));
    place_ = {rank, local_rank, size};
  }

  Place place() const override { return place_; }

  void all_reduce(void* data, int64_t count, DType dtype, ReduceOp op) override {
    const bool is_float = dtype == DType::Float32;
    const bool is_integer = dtype == DType::Int64;
    MPI_Datatype type = is_float ? MPI_FLOAT : is_integer ? MPI_INT64_T : MPI_DOUBLE;
    in_pieces(data, count, is_float ? 4 : 8, [&](void* piece, int length) {
      return MPI_Allreduce(MPI_IN_PLACE, piece, length, type, spelled(op, is_integer), world_);
    });
  }

  void broadcast(void* data, int64_t bytes, int64_t source) override {
    in_pieces(data, bytes, 1, [&](void* piece, int length) {
      return MPI_Bcast(piece, length, MPI_BYTE, static_cast<int>(source), world_);
    });
  }

  bool is_open() const override {
    int finalized = 0;
    MPI_Finalized(&finalized);
    return finalized == 0;
  }

  void close() override {
    if (borrowed_ == 0) MPI_Finalize();
  }

 private:
  MPI_Op spelled(ReduceOp op, bool is_integer) const {
    switch (op) {
      case ReduceOp::Sum:
        return MPI_SUM;
      case ReduceOp::Prod:
        return MPI_PROD;
      case ReduceOp::Max:
        return is_integer ? MPI_MAX : float_max_;
      case ReduceOp::Min:
        return is_integer ? MPI_MIN : float_min_;
      case ReduceOp::LogSumExp:
        break;
    }
    return MPI_OP_NULL;
  }

  /// Whether the program had started MPI itself.
  int borrowed_ = 0;
  MPI_Comm world_ = MPI_COMM_NULL;
  MPI_Op float_max_ = MPI_OP_NULL;
  MPI_Op float_min_ = MPI_OP_NULL;
  Place place_;
};

}  // namespace

extern "C" TENFUSE_API Transport* tenfuse_connect_1() { return new Mpi; }

}  // namespace tenfuse::distributed
