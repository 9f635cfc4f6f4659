#pragma once

#include <string>

namespace tenfuse::cuda {

/// The cubin of `source`, from the cache in `directory`, or else compiled, counted in
/// `stats().compiles` and left there. A cache that is damaged, unwritable or in use by another
/// process costs time and nothing else. An empty `directory` means no cache.
std::string cached_cubin(const std::string& directory, const std::string& source,
                         const std::string& architecture, bool contracts = true);

}  // namespace tenfuse::cuda
