#pragma once

// A parser says what is wrong, and its callers say where.

#include <cstdint>
#include <string>

#include "core/fail.hpp"

namespace tenfuse::io {

/// The limit on a safetensors header, a shard index and an archive's list of members.
inline constexpr int64_t kMaxHeaderBytes = 100'000'000;
/// No deflate stream expands further, so a claim of more is refused before any allocation.
inline constexpr int64_t kMaxExpansion = 1032;

/// Throws FormatError with the cause alone.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void reject(const Parts&... parts) {
  throw FormatError(tenfuse::concat(parts...));  // The JSON library has a concat too.
}

/// An entry that is sound, but that no tensor can hold. The rest of its file can still be read.
class UnsupportedEntry : public FormatError {
 public:
  using FormatError::FormatError;
};

/// `read()`, with `place` before the cause of any FormatError.
template <class Read>
auto within(const std::string& place, const Read& read) {
  try {
    return read();
  } catch (const FormatError& error) {
    reject(place, ": ", error.what());
  }
}

}  // namespace tenfuse::io
