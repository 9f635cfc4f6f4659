#pragma once

namespace tenfuse {

/// A kernel's source file, built into the library by `tenfuse_embed_kernels`.
struct EmbeddedFile {
  const char* name;
  const char* text;
};

}  // namespace tenfuse
