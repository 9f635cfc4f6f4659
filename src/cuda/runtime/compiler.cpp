#include "cuda/runtime/compiler.hpp"

#include <algorithm>
#include <charconv>
#include <span>
#include <vector>

#include "backend/embedded_file.hpp"
#include "core/fail.hpp"
#include "cuda/runtime/hash.hpp"
#include "cuda/runtime/nvrtc.hpp"

namespace tenfuse::cuda {

std::span<const EmbeddedFile> embedded_files();

namespace {

std::vector<const char*> common_options() {
  std::vector<const char*> options = {"--std=c++20", "--device-as-default-execution-space",
                                      "--ptxas-options=--verbose"};
  // From 12.9 on NVRTC keeps a cache of its own, and a hit in it comes with no report from ptxas.
  if (std::pair(nvrtc().major, nvrtc().minor) >= std::pair(12, 9)) options.push_back("--no-cache");
  return options;
}

void require(int result) {
  if (result != 0) fail<BackendUnavailable>("cuda", nvrtc().nvrtcGetErrorString(result));
}

class Compilation {
 public:
  explicit Compilation(const std::string& source) {
    std::vector<const char*> texts;
    std::vector<const char*> names;
    for (const EmbeddedFile& file : embedded_files()) {
      texts.push_back(file.text);
      names.push_back(file.name);
    }
    require(api_.nvrtcCreateProgram(&program_, source.c_str(), "kernel.cu",
                                    static_cast<int>(texts.size()), texts.data(), names.data()));
  }
  Compilation(const Compilation&) = delete;
  Compilation& operator=(const Compilation&) = delete;
  ~Compilation() { api_.nvrtcDestroyProgram(&program_); }

  void run(const std::string& architecture, bool contracts) {
    const std::string target = "--gpu-architecture=" + architecture;
    std::vector<const char*> options = common_options();
    options.push_back(target.c_str());
    if (!contracts) options.push_back("--fmad=false");
    if (api_.nvrtcCompileProgram(program_, static_cast<int>(options.size()), options.data()) != 0) {
      fail<BackendUnavailable>("cuda", compiler_name(), " could not compile a kernel for ",
                               architecture, ":\n", log());
    }
  }

  std::string log() const {
    const std::string terminated = fetch(api_.nvrtcGetProgramLogSize, api_.nvrtcGetProgramLog);
    return terminated.substr(0, terminated.find('\0'));
  }
  std::string image() const { return fetch(api_.nvrtcGetCUBINSize, api_.nvrtcGetCUBIN); }

 private:
  std::string fetch(int (*measure)(Nvrtc::Program, size_t*),
                    int (*copy)(Nvrtc::Program, char*)) const {
    size_t size = 0;
    require(measure(program_, &size));
    std::string bytes(size, '\0');
    require(copy(program_, bytes.data()));
    return bytes;
  }

  const Nvrtc& api_ = nvrtc();
  Nvrtc::Program program_ = nullptr;
};

// The largest number that stands before `unit` in ptxas's report, which lists each function.
int largest_figure(const std::string& log, std::string_view unit) {
  int largest = 0;
  for (size_t end = log.find(unit); end != std::string::npos; end = log.find(unit, end + 1)) {
    const size_t start = log.find_last_not_of("0123456789", end - 1) + 1;
    int figure = 0;
    std::from_chars(log.data() + start, log.data() + end, figure);
    largest = std::max(largest, figure);
  }
  return largest;
}

std::string make_fingerprint() {
  uint64_t files = hash_bytes("");
  for (const EmbeddedFile& file : embedded_files()) {
    files = hash_bytes(file.text, hash_bytes(file.name, files));
  }
  std::string fingerprint = concat(compiler_name(), " ", std::hex, files);
  for (const char* option : common_options()) fingerprint += concat(" ", option);
  return fingerprint;
}

}  // namespace

Cubin compile(const std::string& source, const std::string& architecture, bool contracts) {
  Compilation compilation(source);
  compilation.run(architecture, contracts);
  const std::string log = compilation.log();
  return {.image = compilation.image(),
          .log = log,
          .registers = largest_figure(log, " registers"),
          .spill_bytes = largest_figure(log, " bytes spill stores") +
                         largest_figure(log, " bytes spill loads"),
          .stack_bytes = largest_figure(log, " bytes stack frame")};
}

void check_compiles_for(const Hardware& gpu) {
  int count = 0;
  require(nvrtc().nvrtcGetNumSupportedArchs(&count));
  std::vector<int> known(count);
  require(nvrtc().nvrtcGetSupportedArchs(known.data()));
  if (std::ranges::count(known, gpu.compute_capability) == 0) {
    fail<BackendUnavailable>("cuda", gpu.name, " is ", gpu.architecture(), ", which ",
                             compiler_name(), " does not know; ", how_to_install_nvrtc());
  }
}

std::string compiler_name() { return concat("NVRTC ", nvrtc().major, ".", nvrtc().minor); }

const std::string& compiler_fingerprint() {
  static const auto* const fingerprint = new std::string(make_fingerprint());
  return *fingerprint;
}

}  // namespace tenfuse::cuda
