#pragma once

// The arguments of `map_list`. The host includes this file too.

namespace tenfuse::cuda::arguments {

// With the most numbers that a program has, this fills the 4 KB that a kernel's parameters may
// take.
constexpr int kListWords = 440;

// A map's entry is these words, and then the address of each input and output.
enum ListWord {
  kFirstBlock,
  kElements,
  // The elements of one block. With sums, that is a row.
  kRun,
  kFirstAddress,
};

struct MapList {
  long long maps;
  long long words[kListWords];
};

}  // namespace tenfuse::cuda::arguments
