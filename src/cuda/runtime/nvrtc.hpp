#pragma once

// The part of NVRTC's API that the backend uses, declared here so that building needs no toolkit.

#include <cstddef>
#include <string>
#include <utility>

#include "platform/shared_library.hpp"

namespace tenfuse::cuda {

/// Major and minor version. 12.0 lacks `st.async`. pyproject.toml names the same one.
inline constexpr std::pair kOldestNvrtc(12, 1);

#define ENTRY(name, ...) TENFUSE_ENTRY_POINT(#name, name, __VA_ARGS__)

/// NVRTC's entry points under their own names. They return 0 for success.
struct Nvrtc {
  using Program = struct ProgramTag*;

  platform::EntryPoints entry_points;
  int major = 0;
  int minor = 0;

  ENTRY(nvrtcVersion, int(int* major, int* minor));
  ENTRY(nvrtcGetNumSupportedArchs, int(int* count));
  ENTRY(nvrtcGetSupportedArchs, int(int* compute_capabilities));
  ENTRY(nvrtcGetErrorString, const char*(int result));
  ENTRY(nvrtcCreateProgram,
        int(Program* program, const char* source, const char* name, int header_count,
            const char* const* headers, const char* const* header_names));
  ENTRY(nvrtcDestroyProgram, int(Program* program));
  ENTRY(nvrtcCompileProgram, int(Program program, int option_count, const char* const* options));
  ENTRY(nvrtcGetProgramLogSize, int(Program program, size_t* bytes));
  ENTRY(nvrtcGetProgramLog, int(Program program, char* log));
  ENTRY(nvrtcGetCUBINSize, int(Program program, size_t* bytes));
  ENTRY(nvrtcGetCUBIN, int(Program program, char* cubin));
};

#undef ENTRY

/// Opens NVRTC on first use. Throws BackendUnavailable with what to install.
const Nvrtc& nvrtc();

/// How to get the newest NVRTC that the driver can use, for an error's message.
std::string how_to_install_nvrtc();

}  // namespace tenfuse::cuda
