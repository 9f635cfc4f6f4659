#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace tenfuse::webgpu {

/// What a template can name.
struct Scope {
  std::map<std::string, std::string, std::less<>> words{};
  std::map<std::string, std::vector<Scope>, std::less<>> lists{};
};

/// Stands in for the preprocessor and the generics that WGSL lacks:
///
///     $name, ${name}                the word
///     #if name ... #else ... #end   whether the word is set and not "0", or the list not empty
///     #for i in 4 ... #end          0 to 3; the count may be a word's name
///     #for side in a b ... #end     two or more words
///     #each list ... #end           with the words of each entry in turn
///
/// A directive starts its line. Throws InvalidArgument for an unknown word or directive.
std::string expand(std::string_view text, const Scope& scope);

}  // namespace tenfuse::webgpu
