#pragma once

// The part of NVRTC's API that the backend uses, declared here so that building needs no toolkit.

#include <cstddef>
#include <string>
#include <utility>

namespace tenfuse::cuda {

/// Major and minor version. 12.0 lacks `st.async`. pyproject.toml names the same one.
inline constexpr std::pair kOldestNvrtc(12, 1);

/// NVRTC's entry points under their own names. They return 0 for success.
struct Nvrtc {
  using Program = struct ProgramTag*;

  int major;
  int minor;

  int (*nvrtcVersion)(int* major, int* minor);
  int (*nvrtcGetNumSupportedArchs)(int* count);
  int (*nvrtcGetSupportedArchs)(int* compute_capabilities);
  const char* (*nvrtcGetErrorString)(int result);
  int (*nvrtcCreateProgram)(Program* program, const char* source, const char* name,
                            int header_count, const char* const* headers,
                            const char* const* header_names);
  int (*nvrtcDestroyProgram)(Program* program);
  int (*nvrtcCompileProgram)(Program program, int option_count, const char* const* options);
  int (*nvrtcGetProgramLogSize)(Program program, size_t* bytes);
  int (*nvrtcGetProgramLog)(Program program, char* log);
  int (*nvrtcGetCUBINSize)(Program program, size_t* bytes);
  int (*nvrtcGetCUBIN)(Program program, char* cubin);
};

/// Opens NVRTC on first use. Throws BackendUnavailable with what to install.
const Nvrtc& nvrtc();

/// How to get the newest NVRTC that the driver can use, for an error's message.
std::string how_to_install_nvrtc();

}  // namespace tenfuse::cuda
